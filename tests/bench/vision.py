"""Time the encoding of images beside llama-mtmd-cli, on the same files and threads, and print a Markdown table.

PYTHONPATH=tests/oracle python tests/bench/vision.py make FOLDER --size 450m
python tests/bench/vision.py time FOLDER --llama-mtmd-cli PATH

`make` writes a checkpoint with a released model's shapes and random weights, its GGUF files, and two images that both
programs cut alike. lfmtool's time includes decoding and resizing the image, and llama.cpp's does not.
"""

import argparse
import json
import re
import statistics
import subprocess
from pathlib import Path
from typing import Any

# The language model's width, heads and inner width, and then the tower's, with its layers.
SHAPES = {"450m": ((1024, 16, 4608), (768, 12, 3072, 12)), "1.6b": ((2048, 32, 8192), (1152, 16, 4304, 27))}
KEYS = ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers")
IMAGES = {"one-crop.png": (512, 512), "tiled.png": (1536, 1024)}


def printed_by(*command: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, errors="replace")


def make(args: argparse.Namespace) -> None:
    from make_vision_cases import picture, write_model

    text: dict[str, Any] = dict(zip(KEYS, SHAPES[args.size][0], strict=False))
    tower = dict(zip(KEYS, SHAPES[args.size][1], strict=True))
    layers = ["full_attention" if i in (2, 5, 8, 10, 12, 14) else "conv" for i in range(16)]
    text |= {"num_hidden_layers": 16, "layer_types": layers, "block_auto_adjust_ff_dim": False}
    wrapper = {"projector_hidden_size": 2048, "projector_use_layernorm": False}
    source = args.folder / "checkpoint"
    write_model(source, wrapper, text, tower | {"vision_use_head": False}, {})
    printed_by(args.binary, "convert", source, "-o", args.folder / "vl-{type}.gguf", "--type", args.types)
    for name, size in IMAGES.items():
        picture(*size).save(args.folder / name)


def time_ours(args: argparse.Namespace, model: Path, image: Path) -> float:
    options = ["--image", image, "-p", "Hi", "-n", 0, "--threads", args.threads, "--json"]
    return float(json.loads(printed_by(args.binary, "run", model, *options).stdout)["image_seconds"])


def time_peer(args: argparse.Namespace, model: Path, image: Path) -> float:
    options = ["--mmproj", model.with_name("mmproj-" + model.name), "--image", image, "-p", "Hi", "-n", 1, "--jinja"]
    log = printed_by(args.llama_mtmd_cli, "-m", model, *options, "-t", args.threads, "-c", 4096, "-lv", 4).stderr
    crops = re.findall(r"encoding done in (\d+) ms", log)
    assert crops, log
    return sum(map(int, crops)) / 1000


def time(args: argparse.Namespace) -> None:
    print("| File | Image | lfmtool, s | llama.cpp, s | Ratio |\n|---|---|--:|--:|--:|")
    for model in sorted(args.folder.glob("vl-*.gguf")):
        for name in args.images:
            image = args.folder / name
            turns = [(time_ours(args, model, image), time_peer(args, model, image)) for _ in range(args.rounds)]
            ours, peer = (statistics.median(side) for side in zip(*turns, strict=True))
            print(f"| {model.stem} | {name} | {ours:.2f} | {peer:.2f} | {peer / ours:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["make", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SHAPES, default="450m")
    parser.add_argument("--types", default="q4_k_m,f16", help="the tower of a quantized model is Q8_0")
    parser.add_argument("--binary", type=Path, default="build/lfmtool")
    parser.add_argument("--llama-mtmd-cli", type=Path, default="llama-mtmd-cli")
    parser.add_argument("--images", nargs="+", choices=IMAGES, default=list(IMAGES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="take turns this often, and keep each side's median")
    args = parser.parse_args()
    (make if args.action == "make" else time)(args)


if __name__ == "__main__":
    main()
