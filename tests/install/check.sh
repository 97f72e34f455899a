#!/usr/bin/env bash
# check.sh SOURCE BUILD COMPILER FLAGS: installs into a fresh folder, and uses what is there as a user would.
set -euxo pipefail
source=$1 build=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cmake --install "$build" --prefix usr >/dev/null
cp -r "$source/tests/data/tiny-lfm2" model
cp -r "$source/examples/ledger" example

usr/bin/lfmtool convert model -o model.gguf --type q8_0
[[ $(usr/bin/lfmtool run model.gguf -p "Why is the sky blue?" --temperature 0) = *scatters* ]]

grep -F '\-\-calibrate' usr/share/man/man1/lfmtool.1
. usr/share/bash-completion/completions/lfmtool
COMP_WORDS=(lfmtool verify --ag) COMP_CWORD=2
_lfmtool
[ "${COMPREPLY[*]}" = --against ]

cmake -S example -B example/build -G Ninja -DCMAKE_PREFIX_PATH="$work/usr" -DCMAKE_CXX_COMPILER="$3" -DCMAKE_CXX_FLAGS="$4"
cmake --build example/build
# The sum over the shapes in the model's safetensors header.
example/build/ledger model.gguf | grep -x "2756608 parameters"
