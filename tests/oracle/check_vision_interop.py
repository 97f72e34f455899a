#!/usr/bin/env python3
"""Hands lfmtool's LFM2-VL outputs to llama.cpp and transformers, and takes llama.cpp's own.

PYTHONPATH=LLAMA:LLAMA/gguf-py tests/oracle/check_vision_interop.py LFMTOOL LLAMA

The models are small and random, with the released patch size and tiling, which llama.cpp has built in.
"""

import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUFReader
from make_vision_cases import KEPT_ROWS, TEXT, add_model_level, answer, make_tokenizer, picture, write_model
from tokenizers.pre_tokenizers import ByteLevel

BINARY, LLAMA = (Path(argument).resolve() for argument in sys.argv[1:])
TOWER = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 2}
QUESTION = "What is it?"
TOKENS = 12


def ours(*arguments: Any) -> Any:
    return json.loads(subprocess.check_output([BINARY, *map(str, arguments), "--json", "--threads", "1"]))


def their_mmproj(source: Path, out: Path, kind: str) -> Path:
    sys.argv = ["convert", str(source), "--mmproj", "--outtype", kind, "--outfile", str(out)]
    runpy.run_path(str(LLAMA / "convert_hf_to_gguf.py"), run_name="__main__")
    return out


def check_same_content(mine: Path, theirs: Path) -> None:
    a, b = GGUFReader(mine), GGUFReader(theirs)
    for key, field in b.fields.items():
        if key.startswith("clip.") or key in ("general.architecture", "general.type", "general.file_type"):
            assert (a.fields[key].types, a.fields[key].contents()) == (field.types, field.contents()), key
    tensors = [{t.name: (t.tensor_type, list(t.shape), t.data.tobytes()) for t in file.tensors} for file in (a, b)]
    different = [name for name in tensors[0] | tensors[1] if tensors[0].get(name) != tensors[1].get(name)]
    assert not different, different
    print(f"{mine.name}: the keys and the {len(a.tensors)} tensors equal those of llama.cpp's converter")


def as_bytes(ids: torch.Tensor) -> bytes:
    printable = [byte for byte in range(256) if chr(byte) in ByteLevel.alphabet()]
    spelling = {chr(byte): byte for byte in printable}
    spelling |= {chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    tokens = make_tokenizer().convert_ids_to_tokens(ids.long().tolist(), skip_special_tokens=True)
    return bytes(spelling[letter] for letter in "".join(tokens))


def check_llama_cpp(model: Path, image: Path, right: dict[str, torch.Tensor], exact_crops: int) -> None:
    """llama.cpp resizes without antialiasing, so only crops that need no resizing can agree."""
    command: list[Any] = [LLAMA / "build/bin/llama-mtmd-cli", "-m", model, "--image", image, "-p", QUESTION, "--jinja"]
    command += ["--mmproj", model.with_name("mmproj-" + model.name), "-n", TOKENS, "--temp", 0, "-t", 1, "-c", 2048]
    command += ["--no-warmup", "-lv", 4]
    environment = os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1"}
    for _ in range(30):  # On a busy machine it may exit before its logging thread has printed the closing newlines.
        result = subprocess.run(list(map(str, command)), check=True, capture_output=True, env=environment)
        if result.stdout.endswith(b"\n\n"):
            break
    log = re.sub(r"\d+\.\d+\.\d+\.\d+ I ", "", result.stderr.decode(errors="replace"))
    halves = re.findall(r"Token 0 \(\w+ 16 values\): +(.*)", log)
    found = np.array(" ".join(halves).split(), float).reshape(-1, TEXT["hidden_size"])[:exact_crops]
    rows = right["embeddings"][::256][:exact_crops].numpy()
    error = np.linalg.norm(found - rows) / np.linalg.norm(rows)
    same = result.stdout.strip() == as_bytes(right["greedy"]).strip()
    print(f"  llama.cpp: the first rows of {exact_crops} crops are off by {error:.1e}; same greedy text: {same}")
    assert error < 5e-3 and (same or exact_crops > 1), result.stdout


def check_ours(model: Path, image: Path, right: dict[str, torch.Tensor], *options: Any) -> None:
    saved = image.with_suffix(".logits")
    options = (*options, "-n", TOKENS, "--ignore-eos", "--exact", "--logits", saved, "--force")
    result = ours("run", model, "--image", image, "-p", QUESTION, *options)
    logits = np.fromfile(saved, np.float32).reshape(len(right["ids"]), -1)[-KEPT_ROWS:]
    error = np.linalg.norm(logits - right["logits"].numpy()) / np.linalg.norm(logits)
    print(f"{model.name} on {image.name}, {result['image_tokens']} image tokens: the logits are off by {error:.1e}")
    assert error < 1e-4 and result["ids"] == right["greedy"].tolist()


def check_model(work: Path, normed: bool) -> None:
    source = work / ("normed" if normed else "plain")
    wrapper = {"projector_use_layernorm": normed, "projector_hidden_size": 96}
    write_model(source, wrapper, TEXT, TOWER | {"vision_use_head": False}, {"resample": 3 if normed else 2})
    add_model_level(source)
    for kind in ("f16", "bf16", "q8_0", "f32"):
        model, mmproj = (
            Path(output["path"])
            for output in ours("convert", source, "-o", f"{source}-{kind}.gguf", "--type", kind)["outputs"]
        )
        theirs = their_mmproj(source, work / f"theirs-{kind}.gguf", kind)
        check_same_content(mmproj, theirs)
        assert ours("verify", model, "--mmproj", theirs, "--against", source, "--tokens", 256)["passed"]
    ours("convert", model, "-o", f"{source}-again")
    for width, height, exact_crops in ((320, 224, 1), (1536, 512, 3), (333, 517, 0), (1500, 1100, 0)):
        image = work / f"{width}x{height}.{'png' if exact_crops else 'jpg'}"
        picture(width, height).save(image)
        right = answer(source, [image], "<image>" + QUESTION, TOKENS)
        check_ours(model, image, right)
        if exact_crops:
            check_llama_cpp(model, image, right, exact_crops)
    again = answer(Path(f"{source}-again"), [image], "<image>" + QUESTION, 1)
    assert torch.equal(again["logits"], right["logits"])
    print("transformers gives the same logits from the folder that the GGUF files convert back to")


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as work:
        for normed in (False, True):
            check_model(Path(work), normed)


if __name__ == "__main__":
    main()
