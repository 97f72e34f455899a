#!/usr/bin/env python3
"""Measure `check` and `verify`, and hold `verify` to llama.cpp.

    verify.py time MODEL [--headers LARGE_MODEL]    # seconds for `check`, and for a default `verify` of a Q4_K_M
    verify.py margins MODEL --llama BIN [--imatrix FILE]    # how near llama-quantize's files come to each limit
    verify.py kl MODEL --llama BIN --text FILE      # our mean KL beside llama-perplexity's, on the same tokens
    verify.py quality MODEL --llama BIN --text FILE    # llama-perplexity's KL for our files and llama-quantize's
    verify.py arithmetic MODEL --llama BIN --text FILE    # what each program's kernels add to a Q4_K_M's own loss
    verify.py logits MODEL --llama BIN --text FILE    # seconds for the logits stage, and for llama-perplexity

MODEL is a checkpoint folder, and BIN holds llama.cpp's programs. The exit status is 1 if a right file fails, or if the
two KL figures disagree.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

CONTEXT, WINDOWS = 256, 8
# llama.cpp rounds the activations that meet a K type in blocks of 256, and we in blocks of 32, so it loses more there.
KL_TYPES = ["q8_0", "q5_0", "q4_0"]
KL_TOLERANCE = 0.1


class Bench:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.work = args, work

    def lfmtool(self, *words: object) -> Any:
        command = [self.args.binary, *map(str, words), "--json", "--threads", str(self.args.threads)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1):
            sys.exit(done.stderr)
        return json.loads(done.stdout)

    def llama(self, program: str, *words: object) -> str:
        command = [self.args.llama / program, *map(str, words)]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=True
        ).stdout

    def convert(self, kind: str) -> Path:
        path = self.work / f"{kind}.gguf"
        self.lfmtool("convert", self.args.model, "-o", path, "--type", kind)
        return path

    def timed(self, *words: object) -> tuple[float, Any]:
        started = time.perf_counter()
        report = self.lfmtool(*words)
        return time.perf_counter() - started, report

    def time(self) -> bool:
        headers = self.args.headers or self.args.model
        seconds = statistics.median(self.timed("check", headers)[0] for _ in range(5))
        print(f"check {headers}: {seconds:.3f} s")
        seconds, report = self.timed("verify", self.convert("q4_k_m"), "--against", self.args.model)
        print(f"verify Q4_K_M: {seconds:.1f} s for {report['positions']} positions, {report['verdict']}")
        return report["passed"]

    def margins(self) -> bool:
        base, files = self.convert("bf16"), []
        imatrix = ["--imatrix", self.args.imatrix] if self.args.imatrix else []
        for kind in self.args.types.split(","):
            files.append(self.work / f"llama-{kind}.gguf")
            self.llama("llama-quantize", *imatrix, base, files[-1], kind, self.args.threads)
        report = self.lfmtool("verify", *files, "--against", self.args.model)
        print(f"{'file':22}{'mean KL':>9}{'KL ratio':>10}{'tensor':>8}{'block':>7}{'stepping':>10}  verdict")
        for file in report.get("files", [report]):
            ratio = file["kl_mean"] / file["kl_expected"] if file["kl_expected"] else 0
            tensor = max(entry["error"] / entry["expected"] for entry in file["tensors"])
            block = max(entry["worst_block"] for entry in file["tensors"])
            print(
                f"{Path(file['file']).name:22}{file['kl_mean']:9.4f}{ratio:10.2f}{tensor:8.2f}{block:7.1f}"
                f"{file['stepping_error']:10.3f}  {file['verdict']}"
            )
        return report["passed"]

    def perplexity(self, model: Path, context: int, *options: object) -> str:
        shape = ["-c", context, "-b", context, "-t", self.args.threads, "--kl-divergence-base", self.work / "base.kld"]
        return self.llama("llama-perplexity", "-m", model, "--no-warmup", *shape, *options)

    def save_logits(self, base: Path, context: int, windows: int) -> list[object]:
        """Runs llama-perplexity's first pass. Returns the options with which `verify` scores the same tokens."""
        self.perplexity(base, context, "-f", self.args.text, "--chunks", windows)
        # llama-perplexity scores the second half of each window.
        return ["--text", self.args.text, "--context", context, "--skip", context // 2, "--tokens", context * windows]

    def divergence_log(self, model: Path) -> str:
        # On a busy machine llama.cpp may exit before its logging thread has printed the summary.
        for _ in range(5):
            if "Same top p:" in (log := self.perplexity(model, CONTEXT, "--kl-divergence")):
                return log
        sys.exit(f"llama-perplexity printed no summary:\n{log[-2000:]}")

    def their_kl(self, model: Path) -> tuple[float, float]:
        """The mean and its standard error."""
        mean, error = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", self.divergence_log(model))[0]
        return float(mean), float(error)

    def quality(self) -> bool:
        base = self.convert("bf16")
        self.save_logits(base, CONTEXT, 12)
        print("| Preset | llama-quantize | lfmtool | Ratio |\n|---|---|---|---|")
        for kind in self.args.types.split(","):
            files = [self.work / "llama.gguf", self.convert(kind)]
            self.llama("llama-quantize", base, files[0], kind, self.args.threads)
            scores = [self.their_kl(file) for file in files]
            cells = " | ".join(f"{mean:.4f} ± {error:.4f}" for mean, error in scores)
            print(f"| {kind.upper()} | {cells} | {scores[1][0] / scores[0][0]:.2f} |", flush=True)
            for file in files:
                file.unlink()
        return True

    def arithmetic(self) -> bool:
        file, decoded = self.convert("q4_k_m"), self.work / "decoded.gguf"
        self.lfmtool("convert", file, "-o", decoded, "--type", "f32")
        report = self.lfmtool("verify", file, "--against", decoded, *self.save_logits(decoded, CONTEXT, 4))
        print(f"mean KL from float32 arithmetic on the same weights, over {report['positions']} positions:")
        print(f"lfmtool {report['kl_mean']:.4f}, llama.cpp {self.their_kl(file)[0]:.4f}")
        return True

    def logits(self) -> bool:
        base, file = self.convert("bf16"), self.convert("q4_k_m")
        started = time.perf_counter()
        same = self.save_logits(base, 512, 2)
        self.perplexity(file, 512, "--kl-divergence")
        theirs = time.perf_counter() - started
        report = self.lfmtool("verify", file, "--against", base, *same)
        [ours] = [stage["seconds"] for stage in report["stages"] if stage["name"] == "logits"]
        print(f"the logits stage on 1,024 tokens: {ours:.1f} s; llama-perplexity's two passes: {theirs:.1f} s")
        return report["passed"]

    def kl(self) -> bool:
        same = self.save_logits(self.convert("f32"), CONTEXT, WINDOWS)
        files = [self.convert(kind) for kind in KL_TYPES]
        ours = self.lfmtool("verify", *files, "--against", self.args.model, *same)["files"]
        agree = True
        print(f"{'type':8}{'our KL':>10}{'theirs':>10}{'our perplexity':>16}{'theirs':>10}")
        for path, report in zip(files, ours, strict=True):
            log = self.divergence_log(path)
            kl, perplexity = (float(re.findall(rf"Mean +{name} *: +(\S+)", log)[0]) for name in ("KLD", r"PPL\(Q\)"))
            print(f"{path.stem:8}{report['kl_mean']:10.5f}{kl:10.5f}{report['perplexity']:16.3f}{perplexity:10.3f}")
            agree &= abs(report["kl_mean"] - kl) <= KL_TOLERANCE * kl
        return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["time", "margins", "kl", "quality", "arithmetic", "logits"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--binary", "--lfmtool", default=Path(__file__).parents[2] / "build/lfmtool")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--types", default="q2_k,q3_k_m,q4_0,iq4_xs,q4_k_m,q5_k_m,q6_k,q8_0")
    for option in ("--headers", "--llama", "--imatrix", "--text"):
        parser.add_argument(option, type=Path)
    args = parser.parse_args()
    if (args.job != "time" and not args.llama) or (args.job not in ("time", "margins") and not args.text):
        parser.error("margins needs --llama, and the later jobs need --llama and --text")
    with tempfile.TemporaryDirectory() as work:
        return 0 if getattr(Bench(args, Path(work)), args.job)() else 1


if __name__ == "__main__":
    sys.exit(main())
