#!/usr/bin/env python3
"""Repeat the measurements that the manual publishes, by calling the other scripts here with the manual's arguments.

    tests/bench/all.py --dry-run
    tests/bench/all.py --only quality --llama ../llama.cpp --smol ../SmolLM2-1.7B-Instruct --prose TPJ13.txt

Run it on a quiet machine, with a Python that has transformers, torch, gguf and matplotlib. It builds no peer. A model
that models.py can write is made when it is first needed, unless it is given: all of them take 40 GB. A measurement that
lacks another input is skipped and named, and the exit status is then 1. Models and calibration's files stay in --work,
and a later run reuses them and calibration's times.
"""

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
TINY_MODEL = HERE.parent / "data/tiny-lfm2"
MADE = {
    "lfm-1.2b": "a BF16 checkpoint with the shapes of LFM2.5-1.2B",
    "lfm-2.6b": "the same for LFM2.5-2.6B",
    "lfm-8b": "the same for LFM2-8B-A1B, or a Q4_K_M of it",
    "lfm-8b-cut": "a BF16 checkpoint of that model's first five layers",
    "lfm-24b": "LFM2.5-24B-A2B, of which only the headers and small files are read",
    "qwen3.5": "a checkpoint with the shapes of Qwen3.5-0.8B",
    "mamba2": "the same for Mamba2-780M",
    "lfm3": "the same for LFM3-1.7B",
    "slc2": "the same for SLC2 d20",
    "smol-wide": "SmolLM2-135M-Instruct, with its rows padded by zeros to multiples of 256",
}
INPUTS = MADE | {
    "llama": "llama.cpp's source, with a native build in build/",
    "llama-avx2": "the folder of llama.cpp's shared libraries from a build for AVX2",
    "ik": "ik_llama.cpp's source, with a native build in build/",
    "smol": "SmolLM2-1.7B-Instruct",
    "prose": "the prose of Perl's Locale::Maketext::TPJ13",
    "folklore": 'the Jargon File\'s "Hacker Folklore", version 4.4.7',
    "large-text": "about 10 MB of varied UTF-8 text",
}
RUN_TYPES = "q2_k q3_k_m q4_0 q4_1 q5_0 q5_1 q5_k_m q6_k iq4_nl iq4_xs q8_0 f16 bf16".split()
CONVERT_TYPES = "q4_k_m,q2_k,q3_k_m,q5_k_m,q6_k,iq4_xs,iq4_nl,q8_0,bf16"
QUALITY_TYPES = "q2_k,q3_k_s,q3_k_m,q3_k_l,iq4_xs,iq4_nl,q4_0,q4_1,q4_k_s,q4_k_m,q5_0,q5_1,q5_k_s,q5_k_m,q6_k,q8_0"
Command = list[object]


@dataclass
class Measurement:
    commands: list[Command]
    environment: dict[str, str] = field(default_factory=dict)
    scratch: Path | None = None  # Removed afterwards.


def placeholder(name: str) -> str:
    return f"<{name}>"


def made_path(name: str, args: argparse.Namespace) -> Path:
    return args.work / f"{name}-checkpoint"


class Sections:
    """One method for each part of the manual. An input that is neither given nor made stands as its placeholder."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.binary, self.work = args.binary, args.work
        self.given = {name: Path(vars(args)[name] or placeholder(name)) for name in INPUTS}
        self.given |= {name: made_path(name, args) for name in MADE if not vars(args)[name]}
        self.programs = self.given["llama"] / "build/bin"

    def script(self, name: str, *words: object) -> Command:
        return [sys.executable, HERE / f"{name}.py", *words, "--binary", self.binary]

    def convert(self) -> Iterator[Measurement]:
        """benchmarks.md#convert"""
        for model, kinds in (("lfm-1.2b", CONVERT_TYPES), ("lfm-2.6b", "q4_k_m"), ("lfm-8b-cut", "q4_k_m")):
            options = ["--llama", self.given["llama"], "--types", kinds, "--work", self.work]
            yield Measurement([self.script("convert", self.given[model], *options)])

    def quality(self) -> Iterator[Measurement]:
        """convert.md#quality"""
        for model, kinds in (("smol", "q4_k_m"), ("smol-wide", QUALITY_TYPES)):
            yield self.verification("quality", model, "--text", self.given["prose"], "--types", kinds)

    def calibration(self) -> Iterator[Measurement]:
        """calibration.md#results and benchmarks.md#convert---calibrate"""
        for model, chunks, size, title in (
            ("smol", 6, "1.7b", "SmolLM2-1.7B-Instruct"),
            ("smol-wide", 8, "135m", "SmolLM2-135M-Instruct, widened"),
        ):
            options = ["--llama", self.given["llama"], "--text", self.given["folklore"], "--chunks", chunks]
            outputs = ["--work", self.work / model, "--plot", self.work / f"calibration-{size}.svg", "--title", title]
            yield Measurement([self.script("calibrate", self.given[model], *options, *outputs)])

    def runs(self, model: str, kind: str, *cases: str, peer: str = "llama") -> Measurement:
        file = self.work / f"{model}-{kind}.gguf"
        convert = [self.binary, "convert", self.given[model], "-o", file, "--type", kind, "--force", "--quiet"]
        bench = ["--llama-bench", self.given[peer] / "build/bin/llama-bench"]
        return Measurement([convert, *(self.script("run", file, *bench, *shlex.split(c)) for c in cases)], scratch=file)

    def run(self) -> Iterator[Measurement]:
        """benchmarks.md#run"""
        prefill, decode = "--prompts 512 --new 0 --repeat 1 --rounds 3 --best", "--prompts --rounds 3 --new"
        for model in ("lfm-1.2b", "lfm-2.6b", "lfm-8b", "smol"):
            yield self.runs(model, "q4_k_m", prefill, f"{decode} 12")
        for kind in RUN_TYPES:
            new = 5 if kind in ("f16", "bf16") else 12
            yield self.runs("lfm-1.2b", kind, "--prompts 128 --new 0 --repeat 2", f"{decode} {new}")
        short, deep = "--prompts 2 7 33 129 --new 0", "--prompts --context 8192 --repeat 1 --new 32"
        yield self.runs("lfm-1.2b", "q4_k_m", short, deep, "--prompts --new 0 --cases memory")
        avx2 = self.runs("lfm-1.2b", "q4_k_m", "--new 0 --repeat 1 --rounds 2")
        avx2.environment = {"LFMTOOL_SIMD": "avx2", "LD_LIBRARY_PATH": str(self.given["llama-avx2"])}
        yield avx2
        yield self.runs("smol", "q4_k_m", "--repeat 2 --new 48 --peer-options '-rtr 1'", peer="ik")
        yield self.runs("smol", "q4_k_m", "--prompts --new 0 --repeat 4 --cases start speculation")
        yield self.verification("arithmetic", "smol-wide", "--text", self.given["prose"])

    def families(self) -> Iterator[Measurement]:
        """benchmarks.md#other-families"""
        turns = "--new 24 --repeat 1 --rounds 3"
        for model in ("qwen3.5", "mamba2"):
            yield self.runs(model, "q4_k_m", turns)
        for model in ("lfm3", "slc2"):
            file = self.work / f"{model}.lfm"
            convert = [self.binary, "convert", self.given[model], "-o", file, "--type", "q4_k_m", "--force", "--quiet"]
            yield Measurement([convert, self.script("run", file, *turns.split())], scratch=file)
        options = [self.work / "vision", "--types", "q4_k_m", "--rounds", 2]
        peer = ["--llama-mtmd-cli", self.programs / "llama-mtmd-cli"]
        yield Measurement([self.script("vision", "make", *options), self.script("vision", "time", *options, *peer)])

    def inspect(self) -> Iterator[Measurement]:
        """benchmarks.md#inspect-check-and-verify"""
        yield Measurement([self.script("inspect_bench")])
        yield Measurement([self.script("verify", "time", self.given["lfm-1.2b"], "--headers", self.given["lfm-24b"])])
        yield self.verification("logits", "lfm-1.2b", "--text", self.given["prose"])

    def verification(self, job: str, model: str | Path, *options: object) -> Measurement:
        source = self.given[model] if isinstance(model, str) else model
        return Measurement([self.script("verify", job, source, "--llama", self.programs, *options)])

    def verify(self) -> Iterator[Measurement]:
        """verify.md, with the importance matrices that the calibration section leaves"""
        yield self.verification("margins", TINY_MODEL)
        yield self.verification("margins", "smol-wide")
        yield self.verification("margins", "smol-wide", "--imatrix", self.work / "smol-wide/imatrix.gguf")
        yield self.verification("margins", "smol", "--imatrix", self.work / "smol/imatrix.gguf", "--types", "q4_0")
        yield self.verification("kl", "smol-wide", "--text", self.given["prose"])

    def commands(self) -> Iterator[Measurement]:
        """benchmarks.md#the-smaller-commands"""
        peers = ["--llama", self.given["llama"], "--python", sys.executable, "--zstd", "zstd"]
        options = ["--text", self.given["large-text"], "--work", self.work]
        yield Measurement([self.script("commands", self.given["smol"], *peers, *options)])


SECTIONS: dict[str, Callable[[Sections], Iterator[Measurement]]] = {
    name: getattr(Sections, name)
    for name in ("convert", "quality", "calibration", "run", "families", "inspect", "verify", "commands")
}


def take(measurement: Measurement, args: argparse.Namespace) -> bool:
    """Prints each command and, but for a dry run, runs it. Returns whether all went well."""
    words = {word for command in measurement.commands for word in command}
    unmade = [name for name in MADE if made_path(name, args) in words and not made_path(name, args).exists()]
    commands: list[Command] = [[sys.executable, HERE / "models.py", name, made_path(name, args)] for name in unmade]
    commands += measurement.commands
    settings = [f"{name}={shlex.quote(value)}" for name, value in measurement.environment.items()]
    lines = [" ".join([*settings, shlex.join(map(str, command))]) for command in commands]
    missing = [f"--{name}" for name in INPUTS if any(placeholder(name) in line for line in lines)]
    if args.dry_run:
        print(*lines, sep="\n")
        return True
    if missing:
        print(f"\nSkipped for want of {', '.join(missing)}: {lines[-1]}", flush=True)
        return False
    places = {"TMPDIR": str(args.work.resolve()), "PYTHONPATH": str(HERE.parent / "oracle")}
    environment = os.environ | measurement.environment | places
    try:
        for line, command in zip(lines, commands, strict=True):
            print(f"\n$ {line}\n", flush=True)
            if subprocess.run(list(map(str, command)), env=environment, check=False).returncode:
                return False
        return True
    finally:
        if measurement.scratch:
            measurement.scratch.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", action="extend", choices=SECTIONS, help="sections to run (default: all)")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and run none")
    parser.add_argument("--binary", type=Path, default=Path("build/lfmtool"))
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="a folder on the disk to write to")
    for name, meaning in INPUTS.items():
        parser.add_argument(f"--{name}", dest=name, metavar="PATH", help=meaning)
    args = parser.parse_args()
    for name in INPUTS:
        if vars(args)[name] and not Path(vars(args)[name]).exists():
            parser.error(f"--{name}: {vars(args)[name]} does not exist")
    if not args.dry_run:
        args.work.mkdir(parents=True, exist_ok=True)

    sections, lacking = Sections(args), 0
    for name in args.only or SECTIONS:
        print(f"\n# {name}: {SECTIONS[name].__doc__}", flush=True)
        lacking += sum(not take(measurement, args) for measurement in SECTIONS[name](sections))
    if lacking:
        sys.exit(f"Measurements that failed or were skipped: {lacking}")


if __name__ == "__main__":
    main()
