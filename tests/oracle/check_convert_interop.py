#!/usr/bin/env python3
"""Hands lfmtool's outputs to their real consumers: transformers, the safetensors package and llama.cpp.

PYTHONPATH=LLAMA:LLAMA/gguf-py tests/oracle/check_convert_interop.py LFMTOOL LLAMA
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from convert_models import DATA, FAMILIES, PRESETS, load, reference_gguf, write_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

BINARY, LLAMA = (Path(argument).resolve() for argument in sys.argv[1:])
PROMPT = "Why is the sky blue? Because"


def convert(source: Path, out: Path, *options: str) -> Path:
    command = [str(BINARY), "convert", str(source), "-o", str(out), "--force", "--json", *options]
    return Path(json.loads(subprocess.check_output(command))["outputs"][0]["path"])


def complete(model: Path, prompt: str, tokens: int) -> str:
    options = ["-p", prompt, "-n", str(tokens), "--temp", "0", "-no-cnv", "--no-display-prompt", "-t", "1", "-c", "256"]
    command = [str(LLAMA / "build/bin/llama-completion"), "-m", str(model), *options]
    # On a busy machine it may exit before its logging thread has printed everything, the two closing newlines included.
    for _ in range(30):
        text = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout
        if text.endswith("\n\n"):
            return text.strip()
    raise RuntimeError(f"llama-completion printed no whole answer for {model}")


def check_family(name: str, work: Path) -> None:
    source, theirs = work / name, work / "theirs.gguf"
    write_model(source, FAMILIES[name])
    reference_gguf(LLAMA, source, theirs)
    ours = convert(source, work / "ours.gguf", "--type", "bf16")
    assert complete(ours, PROMPT, 12) == complete(theirs, PROMPT, 12)
    ids = AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt").input_ids
    logits = load(source)(ids).logits
    for gguf in (ours, theirs):
        folder = convert(gguf, work / "back")
        assert load(folder)(ids).logits.equal(logits)
        assert AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids == ids[0].tolist()
    with safe_open(convert(source, work / "model.lfm"), "pt") as bundle:
        assert all(
            bundle.get_tensor(key).equal(value) for key, value in load_file(source / "model.safetensors").items()
        )
        assert bytes(bundle.get_tensor("lfm.asset/config.json")) == (source / "config.json").read_bytes()
    with safe_open(convert(source, work / "model.lfm", "--type", "q4_0", "--compress"), "pt") as bundle:
        assert bundle.metadata()["lfm.recipe_name"] == "q4_0"


def check_float8(work: Path) -> None:
    """Fused experts with one scale for each block of 16 x 16."""
    source = work / "fp8"
    write_model(source, FAMILIES["qwen3_moe"])
    tensors, expected = load(source).state_dict(), {}
    for key in [key for key in tensors if ".experts." in key or key.endswith("proj.weight")]:
        *experts, rows, columns = tensors[key].shape
        scales = tensors[key + "_scale_inv"] = 0.01 + torch.rand(*experts, rows // 16, columns // 16)
        tensors[key] = tensors[key].to(torch.float8_e4m3fn)
        expected[key] = tensors[key].float() * scales.repeat_interleave(16, -1).repeat_interleave(16, -2)
    save_file(tensors, source / "model.safetensors")
    scheme = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
    (source / "config.json").write_text(json.dumps(FAMILIES["qwen3_moe"] | scheme))
    found = load(convert(source, work / "back", "--type", "f32")).state_dict()
    assert all(found[key].equal(value) for key, value in expected.items())


def check_trained_model(work: Path) -> None:
    prompt = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
    expected = complete(convert(DATA / "tiny-lfm2", work / "tiny.gguf"), prompt, 8)
    assert len(expected.split()) > 2
    for preset in [*PRESETS, "f16", "f32", "int8lin", "int8hu", "int8hu_sym", "int4lin"]:
        first_part = convert(DATA / "tiny-lfm2", work / f"{preset}.gguf", "--type", preset, "--split-size", "700KB")
        assert complete(first_part, prompt, 8) == expected, preset


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        for name in FAMILIES:
            check_family(name, Path(work))
            print(name, "passed")
        for check in (check_float8, check_trained_model):
            check(Path(work))
            print(check.__name__, "passed")


if __name__ == "__main__":
    main()
