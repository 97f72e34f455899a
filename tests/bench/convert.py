#!/usr/bin/env python3
"""Time and peak memory of `lfmtool convert`, beside llama.cpp's two steps and beside a plain copy.

    tests/bench/convert.py MODEL_FOLDER --binary build/lfmtool --llama ../llama.cpp --types q4_k_m,q8_0

llama.cpp's converter runs once, under this Python, and its time counts toward every type. Only lfmtool and dd wait for
the disk. Without --llama, lfmtool is compared with the copy alone.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from timing import Cost, cost_of, measure

# The converter refuses a tokenizer whose hash it has not seen, as that of a model with random weights.
CONVERTER = """
import runpy, sys
llama = sys.argv.pop(1)
sys.path[:0] = [llama, llama + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: "lfm2"
runpy.run_path(llama + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--binary", type=Path, default=Path("build/lfmtool"))
    parser.add_argument("--llama", type=Path, help="llama.cpp's source, with a native build in build/")
    parser.add_argument("--types", default="q4_k_m,q8_0,bf16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="of lfmtool and dd; llama.cpp runs once")
    parser.add_argument("--work", type=Path, default=Path.cwd(), help="a folder on the disk to write to")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)

    with tempfile.TemporaryDirectory(dir=args.work) as work:
        out, wide = Path(work) / "out.gguf", Path(work) / "bf16.gguf"
        cost_of(["cat", *args.model.glob("model*.safetensors")])  # Warms the cache.
        copy = sum(
            measure(["dd", f"if={file}", f"of={out}", "bs=4M", "conv=fsync"], out, args.runs).seconds
            for file in args.model.glob("model*.safetensors")
        )
        print(f"dd takes {copy:.2f} s\n")
        if args.llama:
            command = [sys.executable, "-c", CONVERTER, args.llama, args.model, "--outtype", "bf16", "--outfile", wide]
            converter = measure(command, wide)
        print("| Type | lfmtool | Peak | Of dd's time |" + (" llama.cpp | Peak | Speed-up |" if args.llama else ""))
        print("|---" * (7 if args.llama else 4) + "|")
        for name in args.types.lower().split(","):
            command = [args.binary.resolve(), "convert", args.model, "-o", out, "--type", name]
            ours = measure([*command, "--threads", args.threads], out, args.runs)
            row = f"| {name} | {ours.seconds:.2f} s | {ours.megabytes:.0f} MB | {ours.seconds / copy:.2f} |"
            if args.llama:
                command = [args.llama / "build/bin/llama-quantize", wide, out, name, args.threads]
                quantizer = Cost(0, 0) if name == "bf16" else measure(command, out)
                row += f" {converter.seconds:.1f} + {quantizer.seconds:.1f} s |"
                row += f" {max(converter.megabytes, quantizer.megabytes):.0f} MB |"
                row += f" {(converter.seconds + quantizer.seconds) / ours.seconds:.1f}x |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
