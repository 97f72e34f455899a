"""Time prefill and decoding beside llama-bench, on the same files and threads, and print a Markdown table.

python tests/bench/run.py --binary build/lfmtool --llama-bench PATH model.gguf...

--cases adds the time to a first token, the gain from speculation at its best, and the peak memory with a long prompt.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from timing import cost_of

SENTENCE = "The old ferry leaves the north pier at seven, stops at both islands, and is back before the market opens."


def output_of(command: list[Any]) -> Any:
    text = subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stdout
    return json.JSONDecoder().raw_decode(text[min(i for i in (text.find("["), text.find("{")) if i >= 0) :])[0]


def time_ours(args: argparse.Namespace, model: Path, prompt: int, new: int) -> dict[str, Any]:
    command = [args.binary, "bench", model, "--json", "-p", prompt, "-n", new, "--context", args.context]
    return dict(output_of([*command, "--threads", args.threads, "--repeat", args.repeat, "--device", args.device]))


def time_peer(args: argparse.Namespace, model: Path, prompt: int, new: int) -> float | None:
    if args.llama_bench is None:
        return None
    command = [args.llama_bench, "-m", model, "-o", "json", "-p", prompt, "-n", new, "-t", args.threads]
    depth = ["-d", args.context] if new and args.context > 1 else []
    [result] = output_of([*command, "-r", args.repeat, *depth, *shlex.split(args.peer_options)])
    return float(statistics.median(result["samples_ts"]))


def generation(args: argparse.Namespace, model: Path, prompt: str, new: int) -> list[Any]:
    options = ["--temperature", 0, "--threads", args.threads, "--device", args.device, "--json"]
    return [args.binary, "run", model, "-p", prompt, "-n", new, *options]


def start(args: argparse.Namespace, model: Path) -> str:
    commands = {"lfmtool": [*generation(args, model, "Hello", 1), "--raw"]}
    if args.llama_bench:
        options = ["-p", "Hello", "-n", 1, "-t", args.threads, "--no-warmup", "-no-cnv"]
        commands["llama-completion"] = [args.llama_bench.with_name("llama-completion"), "-m", model, *options]
    times = {name: [cost_of(command).seconds for _ in range(args.repeat)] for name, command in commands.items()}
    return "one token, from start to exit: " + ", ".join(f"{n} {statistics.median(t):.2f} s" for n, t in times.items())


def speculation(args: argparse.Namespace, model: Path) -> str:
    command = generation(args, model, f"Repeat this sentence five times: {SENTENCE}", 96)
    guessed, strict = output_of(command), output_of([*command, "--no-speculation"])
    if guessed["ids"] != strict["ids"]:
        raise SystemExit("speculation changed the tokens")
    rates = [report["decode_tokens_per_second"] for report in (guessed, strict)]
    return f"{rates[0]:.1f} tokens a second with speculation and {rates[1]:.1f} without, with the same tokens"


def memory(args: argparse.Namespace, model: Path) -> str:
    command = [*generation(args, model, " a" * 1160, 8), "--raw"]
    tokens, peak = output_of(command)["prompt_tokens"], cost_of(command).megabytes
    return f"with a prompt of {tokens:,} tokens, the {model.stat().st_size / 1e6:.0f} MB file peaks at {peak:.0f} MB"


CASES = {case.__name__: case for case in (start, speculation, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--binary", type=Path, default="build/lfmtool")
    parser.add_argument("--llama-bench", type=Path, help="without it, only lfmtool is timed")
    parser.add_argument("--peer-options", default="", help="further options for llama-bench")
    parser.add_argument("--prompts", type=int, nargs="*", default=[512], help="prompt lengths")
    parser.add_argument("--new", type=int, default=128, help="tokens to decode; 0 for none")
    parser.add_argument("--context", type=int, default=1, help="tokens before decoding")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1, help="take turns this often, and keep each side's median")
    parser.add_argument("--best", action="store_true", help="keep each side's best turn instead")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    rounds = range(args.rounds)

    def kept(rates: Iterable[float]) -> float:
        return max(rates) if args.best else statistics.median(rates)

    if args.prompts or args.new:
        print("| File | Test | lfmtool | Peer | Ratio | Share of bandwidth |\n|---|---|--:|--:|--:|--:|")
    for model in args.models:
        for prompt, new in [(length, 0) for length in args.prompts] + [(0, args.new)] * (args.new > 0):
            turns = [(time_ours(args, model, prompt, new), time_peer(args, model, prompt, new)) for _ in rounds]
            test = "decode" if new else "prefill"
            rate = kept(ours[f"{test}_tokens_per_second"] for ours, _ in turns)
            peer = kept(theirs or 0 for _, theirs in turns)
            compared = f"{peer:.1f} | {rate / peer:.2f}x" if peer else " | "
            shares = [ours["bandwidth_share"] for ours, _ in turns if "bandwidth_share" in ours]
            share = f"{statistics.median(shares):.0%}" if shares else ""
            print(f"| {model.stem} | {test} {prompt or new} | {rate:.1f} | {compared} | {share} |", flush=True)
    for model in args.models:
        for case in args.cases:
            print(f"{model.stem}: {CASES[case](args, model)}", flush=True)


if __name__ == "__main__":
    main()
