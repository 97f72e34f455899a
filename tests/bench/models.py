#!/usr/bin/env python3
"""Write one of the checkpoints that the benchmarks use.

    PYTHONPATH=tests/oracle tests/bench/models.py lfm-1.2b FOLDER

All but smol-wide have a released model's shapes and random weights, so they serve for timings alone. smol-wide is
SmolLM2-135M-Instruct, from the Hub, padded with zeros so that its rows take K-quants. Its logits are unchanged.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from convert_models import DELTA, DENSE, LFM2, LFM3, MAMBA2, config, write_description
from huggingface_hub import snapshot_download
from inspect_models import write_shards
from make_slc2_models import random_state
from safetensors.torch import load_file, save_file

Config = dict[str, Any]
SHARD_VALUES = 1 << 30


def layers(mixers: str) -> Config:
    names = {"c": "conv", "A": "full_attention", "s": "sliding_attention", "g": "linear_attention"}
    return {"num_hidden_layers": len(mixers), "layer_types": [names[letter] for letter in mixers]}


def sizes(vocabulary: int, inner: int, hidden: int = 2048, heads: int = 32, kv_heads: int = 8) -> Config:
    widths = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 128000}
    return widths | attention | {"tie_word_embeddings": True}


def dense(mixers: str, vocabulary: int, inner: int) -> Config:
    return config("lfm2", "Lfm2", **LFM2, **DENSE) | layers(mixers) | sizes(vocabulary, inner)


def routed(mixers: str, vocabulary: int, inner: int, experts: int, expert_inner: int) -> Config:
    routing = {"num_experts": experts, "num_experts_per_tok": 4, "moe_intermediate_size": expert_inner}
    base = config("lfm2_moe", "Lfm2Moe", **LFM2, **routing, num_dense_layers=2)
    return base | layers(mixers) | sizes(vocabulary, inner)


CONFIGS: dict[str, Config] = {
    "lfm-1.2b": dense("ccAccAccAcAcAcAc", 65536, 8192),
    "lfm-2.6b": dense("ccAccAcccAcccAcccAcccAccAccAcc", 128000, 10752),
    "lfm-8b": routed("ccAcccAcccAcccAcccAccAcc", 65536, 7168, 32, 1792),
    "lfm-8b-cut": routed("ccAcc", 65536, 7168, 32, 1792),
    "lfm-24b": routed("ccAc" * 10, 128000, 11776, 64, 1536),
    "lfm3": config("lfm3", "Lfm3", **LFM3)
    | layers("ccAc" + "scAc" * 5)
    | sizes(128000, 7680, heads=16, kv_heads=4)
    | {"head_dim": 128, "sliding_window": 256, "conv_L_cache": 7},
    "qwen3.5": config("qwen3_5_text", "Qwen3_5", **DELTA)
    | layers("gggA" * 6)
    | sizes(248320, 3584, hidden=1024, heads=8, kv_heads=2)
    | {"head_dim": 256, "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "mamba2": MAMBA2
    | {"vocab_size": 50288, "hidden_size": 1536, "num_hidden_layers": 48, "tie_word_embeddings": True}
    | {"num_heads": 48, "head_dim": 64, "n_groups": 1, "state_size": 128},
}


def random_weight(name: str, shape: list[int]) -> torch.Tensor:
    """Sized so that activations neither vanish nor overflow."""
    values = torch.empty(shape, dtype=torch.bfloat16)
    return values.normal_(1, 0.1) if "norm" in name else values.normal_(0, shape[-1] ** -0.5)


def write_random(folder: Path, shapes: dict[str, list[int]]) -> None:
    """A shard at a time, since the largest model does not fit in memory."""
    places, total = {}, 0
    for name, shape in shapes.items():
        places[name] = total // SHARD_VALUES + 1
        total += torch.Size(shape).numel()
    count = max(places.values())
    files = {name: f"model-{place:05}-of-{count:05}.safetensors" for name, place in places.items()}
    for file in sorted(set(files.values())):
        tensors = {name: random_weight(name, shape) for name, shape in shapes.items() if files[name] == file}
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_slc2(folder: Path) -> None:
    settings = {"sequence_len": 2048, "vocab_size": 65536, "n_layer": 20, "n_head": 10, "n_kv_head": 10, "n_embd": 1280}
    convolving = [layer for layer in range(20) if layer % 3 != 1]
    folder.mkdir()
    torch.save(random_state(settings, 5120, convolving), folder / "model_000001.pt")
    (folder / "meta_000001.json").write_text(json.dumps({"step": 1, "model_config": settings}))
    shutil.copy(Path(__file__).parents[1] / "data/pytorch/nanochat/tokenizer.pkl", folder)


def write_wide_smol(folder: Path) -> None:
    source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
        shutil.copyfile(source / name, folder / name)
    # A fourth group of heads, all zero. A norm then averages over a third more values, which its gain and epsilon undo.
    wider = {576: 768, 192: 256}
    settings = json.loads((source / "config.json").read_text())
    settings |= {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
    (folder / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": settings["rms_norm_eps"] * 0.75}))
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        padding = [amount for size in reversed(tensor.shape) for amount in (0, wider.get(size, size) - size)]
        gain = 0.75**0.5 if tensor.dim() == 1 else 1
        tensors[name] = torch.nn.functional.pad(tensor.float() * gain, padding).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def main() -> None:
    special = {"slc2": write_slc2, "smol-wide": write_wide_smol}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[*CONFIGS, *special])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    partial = args.folder.with_name(args.folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    torch.manual_seed(0)
    if args.name in special:
        special[args.name](partial)
    else:
        shapes = write_description(partial, CONFIGS[args.name])
        if args.name == "lfm-24b":  # Only its headers are read.
            write_shards(partial, {name: tuple(shape) for name, shape in shapes.items()}, CONFIGS[args.name], 10)
        else:
            write_random(partial, shapes)
    partial.rename(args.folder)


if __name__ == "__main__":
    main()
