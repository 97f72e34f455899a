#!/usr/bin/env bash
# Checks and times the CUDA backend. Usage: gpu.sh BUILD_FOLDER [MODEL...]
set -euo pipefail
build=$1
shift
root=$(cd "$(dirname "$0")/../.." && pwd)

# The tests skip themselves without a GPU. This fails instead, and says why.
"$build/lfmtool" run "$root/tests/data/tiny-lfm2" --device cuda -p "Why is the sky blue?"

tests=("$build/tests/run/run_tests" --gtest_filter='*/gpu')
"${tests[@]}"
for tool in memcheck racecheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 "${tests[@]}" --gtest_brief=1
done

nvidia-smi --query-gpu=name --format=csv,noheader
for model in "$@"; do
  "$build/lfmtool" bench "$model" --device cuda -p 4096 -n 128
done
