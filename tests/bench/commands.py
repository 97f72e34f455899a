#!/usr/bin/env python3
"""Time the smaller commands from start to exit, beside their peers and beside `cat` of the same input.

    tests/bench/commands.py MODEL_FOLDER --text TEN_MEGABYTES --llama ../llama.cpp --python ../venv/bin/python

Times are medians, from a warm cache. Only lfmtool waits for the disk. A peer whose location is not given is left out.
The outputs need about three times the model's size in --work, and are removed.
"""

import argparse
import json
import math
import os
import random
import re
import shutil
import statistics
import struct
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from convert import CONVERTER
from inspect_models import Shapes, swiglu
from timing import NOTHING, cost_of

TINY_MODEL = Path(__file__).parents[1] / "data/tiny-lfm2"
TOKENIZERS = """
import sys
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file(sys.argv[1])
if hasattr(tokenizer, "compile"):  # From 1.0 on, which transformers 5.27 does not take.
    tokenizer = tokenizer.compile()
print(tokenizer.encode(sys.stdin.buffer.read().decode()).ids)
"""
JOBS = ["start", "tokenize", "diff", "check", "edit", "compress", "safetensors", "tensors"]
Command = Sequence[object]
Peers = dict[str, float]


def write_tiny_tensors(folder: Path, layers: int, experts: int) -> int:
    """A Qwen3 mixture of experts whose matrices are 32 by 32. Returns its number of tensors."""
    d, tokens = 32, json.loads((TINY_MODEL / "config.json").read_text())["vocab_size"]
    layer: Shapes = {f"self_attn.{name}_proj.weight": (d, d) for name in "qkvo"} | {"mlp.gate.weight": (experts, d)}
    for norm in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
        layer[f"{norm}.weight"] = (d,)
    for expert in range(experts):
        layer |= swiglu(f"mlp.experts.{expert}", ("gate_proj", "up_proj", "down_proj"), d, d)
    shapes: Shapes = {"model.embed_tokens.weight": (tokens, d), "lm_head.weight": (tokens, d)}
    shapes["model.norm.weight"] = (d,)
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}

    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    values = bytearray(random.Random(0).randbytes(end))
    values[1::2] = values[1::2].translate(bytes(byte & 0x81 | 0x3C for byte in range(256)))  # Small, finite values.
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)

    config: dict[str, object] = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    config |= dict.fromkeys(("hidden_size", "head_dim", "intermediate_size", "moe_intermediate_size"), d)
    config |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 1)
    config |= {"num_hidden_layers": layers, "num_experts": experts, "norm_topk_prob": True, "vocab_size": tokens}
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 1e6}))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TINY_MODEL / name, folder)
    return len(shapes)


def ids_in(path: Path) -> list[bytes]:
    return re.findall(rb"\d+", path.read_bytes())


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


class Bench:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.work = args, work
        self.weights = sorted(args.model.glob("*.safetensors"))
        self.gguf, self.outputs = work / "q4_k_m.gguf", work / "outputs"
        cost_of(self.lfmtool("convert", args.model, "-o", self.gguf, "--type", "q4_k_m"))

    def lfmtool(self, *words: object) -> Command:
        return [self.args.binary, *words, "--threads", self.args.threads, "--quiet"]

    def once(self, command: Command, stdin: Path = NOTHING, stdout: Path = NOTHING, status: int = 0) -> float:
        shutil.rmtree(self.outputs, ignore_errors=True)
        self.outputs.mkdir()
        os.sync()
        return cost_of(command, stdin, stdout, status).seconds

    def time(self, command: Command, stdin: Path = NOTHING, stdout: Path = NOTHING, status: int = 0) -> float:
        return statistics.median(self.once(command, stdin, stdout, status) for _ in range(self.args.runs))

    def read(self, *files: Path) -> float:
        """The time of `cat`, after a first read that warms the cache for the job too."""
        cost_of(["cat", *files])
        return self.time(["cat", *files])

    def row(self, job: str, ours: float, plain: float, peers: Peers | None = None) -> None:
        compared = [f"{name} | {duration(time)} | {time / ours:.1f}x" for name, time in (peers or {}).items()]
        for peer in compared or [" | | "]:
            print(f"| {job} | {duration(ours)} | {duration(plain)} | {peer} |", flush=True)

    def start(self) -> None:
        def typical(*command: object) -> float:
            return statistics.median(cost_of(command).seconds for _ in range(10 * self.args.runs))

        peers = {}
        if self.args.llama:
            peers["`llama-tokenize --help`"] = typical(self.args.llama / "build/bin/llama-tokenize", "--help")
        self.row("`--version`", typical(self.args.binary, "--version"), typical("cat", NOTHING), peers)

    def tokenize(self) -> None:
        text, printed, commands = self.args.text, self.work / "ids.txt", {}
        plain = self.read(text)
        ours = self.time(self.lfmtool("tokenize", self.args.model), text, printed)
        ids, peers = ids_in(printed), {}
        if self.args.python:
            commands["`tokenizers`"] = [self.args.python, "-c", TOKENIZERS, self.args.model / "tokenizer.json"]
        if self.args.llama:
            program = self.args.llama / "build/bin/llama-tokenize"
            commands["`llama-tokenize`"] = [program, "-m", self.gguf, "--stdin", "--ids", "--no-escape"]
        for name, command in commands.items():
            seconds = self.time(command, text, printed)
            peers[name if ids_in(printed) == ids else f"{name}, whose ids differ"] = seconds
        self.row(f"`tokenize`, {text.stat().st_size / 1e6:.1f} MB to {len(ids):,} tokens", ours, plain, peers)

    def diff(self) -> None:
        plain = self.read(*self.weights, self.gguf)
        ours = self.time(self.lfmtool("diff", self.args.model, self.gguf, "--values"), status=1)
        self.row("`diff --values`, the checkpoint and its Q4_K_M", ours, plain)

    def check(self) -> None:
        for name, source, files in (("checkpoint", self.args.model, self.weights), ("Q4_K_M", self.gguf, [self.gguf])):
            plain = self.read(*files)
            self.row(f"`check --values`, the {name}", self.time(self.lfmtool("check", source, "--values")), plain)

    def edit(self) -> None:
        plain, peers = self.read(self.gguf), {}
        # A new value each time, since a file with no change is not written.
        edits = [self.lfmtool("edit", self.gguf, "--set", f"general.name=Edit {i}") for i in range(self.args.runs)]
        ours = statistics.median(self.once(command) for command in edits)
        copy = self.outputs / "copy.gguf"
        if self.args.python:
            script = [self.args.python, "-m", "gguf.scripts.gguf_new_metadata"]
            peers["`gguf_new_metadata`"] = self.time([*script, self.gguf, copy, "--general-name", "Theirs"])
        peers["`dd conv=fsync`"] = self.time(["dd", f"if={self.gguf}", f"of={copy}", "bs=4M", "conv=fsync"])
        self.row("`edit`, the Q4_K_M", ours, plain, peers)

    def compress(self) -> None:
        def share() -> str:
            written = sum(file.stat().st_size for file in self.outputs.iterdir())
            return f"to {written / sum(file.stat().st_size for file in self.weights):.2f} of its size"

        plain, peers = self.read(*self.weights), {}
        ours = self.time(self.lfmtool("convert", self.args.model, "-o", self.outputs / "model.lfm", "--compress"))
        job = f"`convert --compress`, {share()}"
        if self.args.zstd:
            options = [f"-T{self.args.threads}", "-3"]
            files = [file.resolve() for file in self.weights]  # zstd skips symbolic links.
            seconds = self.time([self.args.zstd, *options, *files, "--output-dir-flat", self.outputs])
            peers[f"`zstd {' '.join(options)}`, {share()}"] = seconds
        self.row(job, ours, plain, peers)

    def safetensors(self) -> None:
        plain = self.read(self.gguf)
        ours = self.time(self.lfmtool("convert", self.gguf, "-o", self.outputs / "model", "--type", "bf16"))
        copies = [["dd", f"if={file}", f"of={self.outputs / 'copy'}", "bs=4M", "conv=fsync"] for file in self.weights]
        peers = {"`dd conv=fsync` of the checkpoint": sum(self.time(copy) for copy in copies)}
        self.row("`convert`, the Q4_K_M to BF16 safetensors", ours, plain, peers)

    def tensors(self) -> None:
        source, output = self.work / "tiny-tensors", self.outputs / "model.gguf"
        count = write_tiny_tensors(source, self.args.layers, self.args.experts)
        plain, peers = self.read(source / "model.safetensors"), {}
        ours = self.time(self.lfmtool("convert", source, "-o", output, "--type", "q8_0"))
        if self.args.llama and self.args.python:
            converter = [self.args.python, "-c", CONVERTER, self.args.llama, source, "--outtype", "q8_0"]
            peers["`convert_hf_to_gguf.py`, one run"] = self.once([*converter, "--outfile", output])
        self.row(f"`convert`, {count:,} tiny tensors to Q8_0", ours, plain, peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a BF16 checkpoint's folder")
    parser.add_argument("--text", type=Path, help="for tokenize: about 10 MB of UTF-8")
    parser.add_argument("--binary", type=Path, default=Path("build/lfmtool"))
    parser.add_argument("--llama", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--python", type=Path, help="one with tokenizers, gguf and what llama.cpp's converter needs")
    parser.add_argument("--zstd", type=Path, help="the zstd program")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--layers", type=int, default=48, help="of the model with tiny tensors")
    parser.add_argument("--experts", type=int, default=256, help="in each of those layers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path.cwd(), help="a folder on the disk to write to")
    args = parser.parse_args()
    if "tokenize" in args.only and not args.text:
        parser.error("tokenize needs --text")
    if not any(args.model.glob("*.safetensors")):
        sys.exit(f"{args.model} holds no safetensors file")
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(args.threads)

    with tempfile.TemporaryDirectory(dir=args.work) as work:
        bench = Bench(args, Path(work))
        print("| Job | lfmtool | `cat` | Peer | Its time | Speed-up |\n|---|--:|--:|---|--:|--:|")
        for job in args.only:
            getattr(bench, job)()


if __name__ == "__main__":
    main()
