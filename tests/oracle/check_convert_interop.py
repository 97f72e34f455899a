#!/usr/bin/env python3
"""Hands lfmtool's outputs to their real consumers: transformers, the safetensors package and llama.cpp.

PYTHONPATH=LLAMA:LLAMA/gguf-py tests/oracle/check_convert_interop.py LFMTOOL LLAMA
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from convert_models import DATA, FAMILIES, NEWER_THAN_LLAMA, PRESETS, load, reference_gguf, write_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

BINARY, LLAMA = (Path(argument).resolve() for argument in sys.argv[1:])
PROMPT = "Why is the sky blue? Because"
WINDOW = 128
QWEN_TOWER: dict[str, Any] = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
}
LFM3_TOWER: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "layer_types": ["conv"],
}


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


def llama_log_probabilities(model: Path, work: Path, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of a window, and what llama.cpp predicts over its second half, to 16 bits."""
    saved, text = work / "logits.bin", work / "text.txt"
    text.write_text(" ".join(f"{PROMPT} {number}." for number in range(40)))
    options = ["-c", str(WINDOW), "-b", str(WINDOW), "-ub", str(batch), "--chunks", "1", "-t", "1", "-fa", "off"]
    options += ["-ctk", "f32", "-ctv", "f32", "-f", str(text), "--kl-divergence-base", str(saved)]
    subprocess.run(
        [str(LLAMA / "build/bin/llama-perplexity"), "-m", str(model), *options], check=True, capture_output=True
    )
    ids = np.fromfile(saved, np.int32, WINDOW, offset=20)
    rows = np.fromfile(saved, np.uint16, offset=20 + 4 * WINDOW).reshape(WINDOW // 2 - 1, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T[..., None]
    return torch.from_numpy(ids).long(), torch.from_numpy(least + scale * rows[:, 4:])


def check_logits(name: str, source: Path, work: Path) -> None:
    """llama.cpp on our GGUF against transformers on the source, in one batch and token by token."""
    ours = convert(source, work / "wide.gguf", "--type", "f32")
    for batch in (WINDOW, 1):
        ids, found = llama_log_probabilities(ours, work, batch)
        if AutoTokenizer.from_pretrained(source)("").input_ids:  # llama-perplexity starts each window with BOS.
            ids[0] = FAMILIES[name]["bos_token_id"]
        expected = load(source)(ids[None]).logits[0, WINDOW // 2 : -1].log_softmax(-1)
        worst = (found - expected.maximum(found.min(-1, keepdim=True).values)).abs().max().item()
        print(f"{name}: in batches of {batch}, llama.cpp's log-probabilities are within {worst:.1e}")
        assert worst < 5e-3
    complete(convert(source, work / "narrow.gguf", "--type", "q4_k_m"), PROMPT, 4)


def check_family(name: str, work: Path) -> None:
    source, theirs = work / name, work / "theirs.gguf"
    # llama.cpp ignores Mistral's window, so only a model without one can agree.
    write_model(source, FAMILIES[name] | ({"sliding_window": None} if name == "mistral" else {}))
    files = [convert(source, work / "ours.gguf", "--type", "bf16")]
    if name not in NEWER_THAN_LLAMA:
        reference_gguf(LLAMA, source, theirs)
        assert complete(files[0], PROMPT, 12) == complete(theirs, PROMPT, 12)
        subprocess.run(
            [BINARY, "verify", theirs, "--against", source, "--tokens", "256"], check=True, capture_output=True
        )
        check_logits(name, source, work)
        files.append(theirs)
    ids = AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt").input_ids
    logits = load(source)(ids).logits
    for gguf in files:
        folder = convert(gguf, work / "back")
        # A GGUF holds the exponential of a decay, which does not come back to the bit.
        is_exact = not any(key.endswith("A_log") for key in load_file(source / "model.safetensors"))
        torch.testing.assert_close(load(folder)(ids).logits, logits, rtol=0, atol=0 if is_exact else 1e-4)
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


def check_wrappers(work: Path) -> None:
    """The language model of a vision model, as transformers saves that, gives the same logits on text."""
    towers = {
        "lfm3_vl": ("lfm3", LFM3_TOWER),
        "qwen3_5": ("qwen3_5", QWEN_TOWER),
        "qwen3_5_moe": ("qwen3_5_moe", QWEN_TOWER),
    }
    for model_type, (family, tower) in towers.items():
        source = work / f"wrapped-{model_type}"
        write_model(source, FAMILIES[family])
        config = AutoConfig.for_model(model_type, text_config=dict(FAMILIES[family]), vision_config=dict(tower))
        whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for parameter in whole.parameters():
            parameter.data.normal_(0, 0.2)
        whole.save_pretrained(source)
        ids = torch.arange(5, 45)[None]
        for middle in (source, convert(source, work / "wrapped.gguf"), convert(source, work / "wrapped.lfm")):
            found = load(convert(middle, work / "back"))(ids).logits
            torch.testing.assert_close(found, whole(ids).logits, rtol=0, atol=1e-4)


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
        for check in (check_float8, check_wrappers, check_trained_model):
            check(Path(work))
            print(check.__name__, "passed")


if __name__ == "__main__":
    main()
