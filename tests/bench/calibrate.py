"""Compare `convert --calibrate` with llama-quantize and an imatrix from the same text, by llama-perplexity's KL.

    python tests/bench/calibrate.py MODEL --llama CHECKOUT --text HELD_OUT --work DIR

Every file and time is kept in DIR and made only once, so an interrupted run carries on. The first type is converted by
itself and timed. Further ones share one run.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from timing import cost_of

TEXTS = Path(__file__).parents[2] / "lib/calibrate/text"


def calibration_text(model: Path) -> str:
    """The built-in text as lfmtool lays it out, with the chats in the model's template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    text = "".join((TEXTS / f"{name}.txt").read_text() + "\n" for name in ("prose", "code", "languages"))
    text = text.replace("=====\n", "\n")
    for chat in (TEXTS / "chats.txt").read_text().split("=====\n"):
        turns = re.split(r"^(?:>>>|<<<) ", chat, flags=re.MULTILINE)[1:]
        messages = [{"role": ("user", "assistant")[i % 2], "content": turn.strip()} for i, turn in enumerate(turns)]
        text += str(tokenizer.apply_chat_template(messages, tokenize=False))
    return text


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work = args, args.work
        self.programs = args.llama / "build/bin"
        self.windows = ["-c", 512, "-b", 512, "-t", args.threads]
        self.base = self.work / "bf16.gguf"

    def step(self, name: str, *command: object) -> dict[str, Any]:
        record = self.work / f"{name}.json"
        if not record.exists():
            printed = record.with_suffix(".out")
            cost = cost_of(command, stdout=printed)
            record.write_text(json.dumps(cost._asdict() | {"output": printed.read_text(errors="replace")}))
            printed.unlink()
        return dict(json.loads(record.read_text()))

    def baseline(self, kind: str) -> list[float]:
        text, imatrix = self.work / "calibration.txt", self.work / "imatrix.gguf"
        if not text.exists():
            text.write_text(calibration_text(self.args.model))
        converter = [sys.executable, self.args.llama / "convert_hf_to_gguf.py", self.args.model, "--outtype", "bf16"]
        observer = [self.programs / "llama-imatrix", "-m", self.base, "-f", text, "--parse-special", "--no-ppl"]
        quantizer = [self.programs / "llama-quantize", "--imatrix", imatrix, self.base]
        steps = [
            self.step("convert", *converter, "--outfile", self.base),
            self.step("imatrix", *observer, "-o", imatrix, *self.windows),
            self.step(f"quantize-{kind}", *quantizer, self.work / f"llama-{kind}.gguf", kind, self.args.threads),
        ]
        return [step["seconds"] for step in steps]

    def calibrate(self, kinds: list[str]) -> dict[str, Any]:
        command = [self.args.binary, "convert", self.args.model, "--calibrate", "--json", "--force"]
        options = ["--type", ",".join(kinds), "-o", self.work / "ours-{type}.gguf", "--threads", self.args.threads]
        return self.step("calibrate-" + "-".join(kinds), *command, *options)

    def judge(self, name: str) -> tuple[int, float, float]:
        """The file's bytes, its mean KL and the 99th percentile."""
        command = [self.programs / "llama-perplexity", *self.windows, "--kl-divergence-base", self.work / "base.kld"]
        self.step("logits", *command, "-m", self.base, "-f", self.args.text, "--chunks", self.args.chunks)
        path = self.work / f"{name}.gguf"
        log = self.step(f"judge-{name}", *command, "-m", path, "--kl-divergence")["output"]
        if "Same top p:" not in log:
            (self.work / f"judge-{name}.json").unlink()
            sys.exit("llama-perplexity ended before it printed its summary, as it may on a busy machine. Run again.")
        mean, tail = (float(re.findall(rf"{label} +KLD: +(\S+)", log)[0]) for label in ("Mean", "99.0%"))
        return path.stat().st_size, mean, tail


def plot(path: Path, title: str, points: dict[str, dict[str, tuple[int, float, float]]]) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(5, 3.6), layout="constrained")
    for (tool, files), marker in zip(points.items(), "os", strict=True):
        axes.plot(
            *zip(*sorted((size / 1e6, mean) for size, mean, _ in files.values()), strict=True),
            marker=marker,
            label=tool,
        )
    for kind, (size, mean, _) in next(iter(points.values())).items():
        axes.annotate(kind, (size / 1e6, mean), xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set(title=title, xlabel="File size, MB", ylabel="Mean KL divergence", yscale="log", xmargin=0.12)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's source, built in build/")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--binary", type=Path, default="build/lfmtool")
    parser.add_argument("--types", default="Q4_K_M,Q3_K_M,Q2_K,Q5_K_M,Q4_0")
    parser.add_argument("--chunks", type=int, default=8, help="windows of 512 tokens, whose second halves are scored")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path, help="an image of size against KL")
    parser.add_argument("--title", default="")
    parser.add_argument("--baseline-only", action="store_true")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    bench, kinds = Bench(args), args.types.upper().split(",")

    theirs = {kind: (bench.baseline(kind), *bench.judge(f"llama-{kind}")) for kind in kinds}
    if args.baseline_only:
        print(json.dumps(theirs))
        return
    timed = bench.calibrate(kinds[:1])
    survey = json.loads(timed["output"])["calibration"]["survey_seconds"]
    steps = " + ".join(f"{seconds:.0f}" for seconds in theirs[kinds[0]][0])
    peak = f", peak {timed['megabytes']:.0f} MB" if "megabytes" in timed else ""
    print(f"{kinds[0]}: survey {survey:.0f} s, fit {timed['seconds'] - survey:.0f} s{peak}; llama.cpp {steps} s")
    if kinds[1:]:
        bench.calibrate(kinds[1:])
    print("| Size of | MB | Theirs | Mean KL | Theirs | Ratio | 99% | Theirs |\n|---|--:|--:|--:|--:|--:|--:|--:|")
    for kind, (_, size, mean, tail) in theirs.items():
        our_size, our_mean, our_tail = bench.judge(f"ours-{kind}")
        sizes, means = f"{our_size / 1e6:.2f} | {size / 1e6:.2f}", f"{our_mean:.4f} | {mean:.4f}"
        print(f"| {kind} | {sizes} | {means} | {our_mean / mean:.2f} | {our_tail:.3f} | {tail:.3f} |", flush=True)
    if args.plot:
        ours = {kind: bench.judge(f"ours-{kind}") for kind in kinds}
        baselines = {kind: bench.judge(f"llama-{kind}") for kind in kinds}
        plot(args.plot, args.title, {"llama-quantize with an imatrix": baselines, "lfmtool --calibrate": ours})


if __name__ == "__main__":
    main()
