#!/usr/bin/env python3
"""Writes the expected values under tests/data/convert, from gguf, torch, transformers, PEFT and llama.cpp.

PYTHONPATH=LLAMA:LLAMA/gguf-py tests/oracle/make_convert_cases.py LLAMA [PART...]

The parts are blocks, families, encoders, presets and adapters.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peft
import torch
from convert_models import (
    DATA,
    FAMILIES,
    NEWER_THAN_LLAMA,
    PRESETS,
    load,
    noise,
    reference_gguf,
    write_model,
    write_weights,
)
from safetensors.numpy import save_file
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion

OUT = DATA / "convert"
BLOCK_TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()


def blocks(llama: Path, _work: Path) -> None:
    """Random bytes with their decoded values, and llama.cpp's own encoding of heavy-tailed weights."""
    random = np.random.default_rng(0)
    ggml = ctypes.CDLL(str(llama / "build/bin/libggml-base.so"))
    ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    weights = (0.02 * random.standard_t(8, 8192)).astype(np.float32)
    tensors = {"weights": weights}
    for name in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        stored = random.integers(0, 256, (100, size), np.uint8)
        with np.errstate(all="ignore"):
            finite = np.isfinite(gguf.dequantize(stored, kind)).all(axis=1)
        stored = stored[finite][: 3 if values == 256 else 19]
        tensors[name] = stored.reshape(-1)
        tensors[name + ".values"] = gguf.dequantize(stored, kind).reshape(-1)
        encoded = tensors[name + ".reference"] = np.zeros(weights.size // values * size, np.uint8)
        ggml.ggml_quantize_chunk(int(kind), weights.ctypes.data, encoded.ctypes.data, 0, 1, weights.size, None)
    codes = torch.arange(256, dtype=torch.uint8)
    for name, dtype in (("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)):
        tensors[name], tensors[name + ".values"] = codes.numpy(), codes.view(dtype).float().numpy()
    # Every exponent of a half float, with ties among them.
    wide = np.ldexp(random.integers(-4096, 4096, 1001), random.integers(-40, 4, 1001)).astype(np.float32)
    tensors["wide"] = wide
    for name, dtype in (("F16", torch.float16), ("BF16", torch.bfloat16)):
        narrow = torch.from_numpy(wide).to(dtype)
        tensors[name], tensors[name + ".values"] = narrow.view(torch.uint8).numpy(), narrow.float().numpy()
    save_file(tensors, OUT / "blocks.safetensors")


def describe(path: Path) -> dict[str, Any]:
    """Each tensor's type, shape and a sum over its bytes, and the settings."""
    file = gguf.GGUFReader(path)
    tensors = {}
    for tensor in file.tensors:
        data, kind = tensor.data, tensor.tensor_type.name
        if tensor.name == "conf_proj.weight":  # A single row, which lfmtool keeps in float32.
            data, kind = gguf.dequantize(data, tensor.tensor_type), "F32"
        raw = data.reshape(-1).view(np.uint8).astype(np.int64)
        tensors[tensor.name] = f"{kind} {tensor.shape.tolist()[::-1]} {int(raw @ np.arange(1, raw.size + 1))}"
    wanted = (file.fields["general.architecture"].contents() + ".", "tokenizer.ggml.mask_token_id")
    keys = {key: field.contents() for key, field in file.fields.items() if key.startswith(wanted)}
    return {"gguf": tensors, "keys": keys}


def families(llama: Path, work: Path) -> dict[str, Any]:
    """What llama.cpp's converter writes."""
    cases = {}
    for name, config in FAMILIES.items():
        shapes = write_model(work / name, config)
        if name in NEWER_THAN_LLAMA:
            cases[name] = {"config": config, "shapes": shapes}
            continue
        reference_gguf(llama, work / name, work / "reference.gguf")
        cases[name] = {"config": config, "shapes": shapes} | describe(work / "reference.gguf")
    return cases


def modules(*names: str) -> list[dict[str, str]]:
    paths = [f"{i}_{name}" if i else "" for i, name in enumerate(names)]
    return [
        {"path": path, "type": "sentence_transformers.models." + name} for path, name in zip(paths, names, strict=True)
    ]


def pooled(settings: dict[str, Any]) -> dict[str, Any]:
    return {"modules.json": modules("Transformer", "Pooling", "Normalize"), "1_Pooling/config.json": settings}


COLBERT = {
    "modules.json": modules("Transformer", "Dense"),
    "1_Dense/config.json": {"activation_function": "torch.nn.modules.linear.Identity", "bias": False},
}
DRAFT = {"block_size": 9, "markov_rank": 32, "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1, 1]}}
DRAFT_SHAPES = {
    "fc.weight": [64, 192],
    "hidden_norm.weight": [64],
    "markov_head.markov_w1.weight": [1024, 32],
    "markov_head.markov_w2.weight": [1024, 32],
    "confidence_head.proj.weight": [1, 96],
    "confidence_head.proj.bias": [1],
}
# Each has a family, a class, and the files beside its weights.
ENCODERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "causal colbert": ("lfm2", "Lfm2Model", COLBERT),
    "causal embedder": ("lfm2", "Lfm2Model", pooled({"pooling_mode": "lasttoken"})),
    "colbert": ("lfm2", "Lfm2BidirectionalModel", COLBERT),
    "embedder": ("lfm2", "Lfm2BidirectionalModel", pooled({"pooling_mode_cls_token": True})),
    "mean embedder": ("lfm2", "Lfm2BidirectionalModel", pooled({"pooling_mode_mean_tokens": True})),
    "encoder": ("lfm2", "Lfm2BidirectionalModel", {}),
    "draft": ("qwen3", "Qwen3DSparkModel", {}),
}


def encoders(llama: Path, work: Path) -> dict[str, Any]:
    """The same for models that do not write text."""
    cases = {}
    write_model(work / "target", FAMILIES["lfm2"])
    for name, (family, class_name, files) in ENCODERS.items():
        folder, config = work / name, FAMILIES[family] | {"architectures": [class_name]}
        shapes = {key.removeprefix("model."): shape for key, shape in write_model(folder, FAMILIES[family]).items()}
        if name == "draft":
            del shapes["embed_tokens.weight"]
            config, shapes = config | DRAFT, shapes | DRAFT_SHAPES
        write_weights(folder / "model.safetensors", shapes, {})
        for path, content in (files | {"config.json": config}).items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(json.dumps(content))
        if files is COLBERT:
            write_weights(folder / "1_Dense/model.safetensors", {"linear.weight": [32, 64]}, {})
        reference_gguf(llama, folder, work / "reference.gguf", "--target-model-dir", str(work / "target"))
        cases[name] = {"config": config, "shapes": shapes, "files": files} | describe(work / "reference.gguf")
    return cases


def presets(llama: Path, work: Path) -> dict[str, Any]:
    """llama-quantize's type for each tensor, in the order of their names, as the letter 'A' + its type id."""
    wide = {"hidden_size": 256, "intermediate_size": 256}
    hybrid = {"num_hidden_layers": 17, "layer_types": ["conv", "full_attention"] * 8 + ["conv"]}
    routed = wide | {"moe_intermediate_size": 256, "num_hidden_layers": 9}
    delta = {"num_hidden_layers": 10, "layer_types": ["linear_attention", "full_attention"] * 5, "head_dim": 64}
    delta |= {"num_key_value_heads": 1, "linear_num_value_heads": 16}
    configs = {
        "hybrid": FAMILIES["lfm2"] | wide | hybrid,
        "hybrid experts": FAMILIES["lfm2_moe"] | routed | hybrid | {"num_experts": 3, "num_dense_layers": 2},
        "eight experts": FAMILIES["qwen3_moe"] | routed | {"num_experts": 8, "head_dim": 64},
        "grouped heads": FAMILIES["qwen3"] | wide | {"num_hidden_layers": 10, "num_attention_heads": 8},
        "odd rows": FAMILIES["llama"] | wide | {"hidden_size": 96, "num_hidden_layers": 9, "attention_bias": False},
        "eighty layers": FAMILIES["llama"] | wide | {"num_hidden_layers": 80, "attention_bias": False},
        "delta rule": FAMILIES["qwen3_5"] | wide | delta,
        "shared expert": FAMILIES["qwen3_5_moe"]
        | routed
        | delta
        | {"num_experts": 3, "shared_expert_intermediate_size": 256},
        "state space": FAMILIES["mamba2"] | {"hidden_size": 256, "head_dim": 64},
    }
    cases = {}
    for name, config in configs.items():
        write_model(work / name, config)
        reference_gguf(llama, work / name, work / "reference.gguf")
        types = {}
        for preset in PRESETS:
            command = [str(llama / "build/bin/llama-quantize"), "--dry-run", str(work / "reference.gguf"), preset]
            log = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stderr
            lines = re.findall(r"^\[ *\d+/ *\d+\] +(\S+) .*type = +(\w+),[^(\n]*(?:\((\w+)\))?", log, re.MULTILINE)
            ids = [gguf.GGMLQuantizationType[(new or old).upper()] for _, old, new in sorted(lines)]
            types[preset] = "".join(chr(ord("A") + number) for number in ids)
        cases[name] = {"config": config, "types": types}
    return cases


ATTENTION = {"target_modules": ["q_proj", "k_proj"]}
FUSED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\..*q_proj": 6},
    "alpha_pattern": {"0.self_attn.k_proj": 3},
}
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "all_linear": ("lfm2", {"target_modules": "all-linear"}),
    "rslora_patterns_biases": ("llama", ATTENTION | PATTERNS | {"use_rslora": True, "bias": "lora_only"}),
    "dora": ("qwen3", ATTENTION | {"use_dora": True}),
    "embedding_and_head": ("qwen2", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved_head": ("lfm2", ATTENTION | {"modules_to_save": ["lm_head", "ffn_norm", "conv.conv"]}),
    "saved_embedding": ("qwen3", ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "saved_and_tied": ("qwen3", ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "added_tokens": ("lfm2", ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "added_tokens_trained_alone": ("lfm2", ATTENTION | {"trainable_token_indices": [1030, 7]}),
    "tokens_by_layer": ("llama", ATTENTION | {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 3]}}),
    "fused_experts": ("lfm2_moe", FUSED | {"alpha_pattern": {"experts.down_proj": 5}}),
    "fused_down_and_router": (
        "qwen3_moe",
        FUSED | {"target_parameters": ["experts.down_proj", "gate.weight"], "rank_pattern": {"gate.weight": 2}},
    ),
    "experts_apart": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "gates": ("lfm3", {"target_modules": ["g_proj", "o_proj"]}),
    "delta_rule": ("qwen3_5", {"target_modules": "all-linear", "modules_to_save": ["input_layernorm"]}),
    "shared_expert": ("qwen3_5_moe", {"target_modules": ["shared_expert_gate", "in_proj_z"]}),
}


def probe(tensor: torch.Tensor) -> float:
    return round(float(tensor.double().numpy().reshape(-1) @ noise("probe", tensor.numel())) / 128, 5)


def adapters(_llama: Path, work: Path) -> dict[str, Any]:
    """The adapter as PEFT saves it, and each merged tensor's product with a probe."""
    cases = {}
    for name, (family, options) in ADAPTERS.items():
        base, folder = work / f"{name}-base", work / name
        base_shapes = write_model(base, FAMILIES[family])
        trained, fresh = load(base), load(base)
        for model in (trained, fresh) if name.startswith("added_tokens") else ():
            model.resize_token_embeddings(1032)
        trained = peft.get_peft_model(trained, peft.LoraConfig(r=4, lora_alpha=10, **options))
        for parameter in trained.parameters():
            parameter.data.normal_()
        trained.save_pretrained(folder)
        saved = load_file(folder / "adapter_model.safetensors")
        shapes = {key: list(value.shape) for key, value in saved.items()}
        copies = {a: b for a in saved for b in sorted(saved, reverse=True) if b < a and saved[a].equal(saved[b])}
        config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": family}
        if name == "experts_apart":  # As saved with transformers 4. PEFT fuses these on loading.
            config |= options | {"target_parameters": None, "rank_pattern": {}, "alpha_pattern": {}}
            shapes = {
                "base_model.model." + key.replace(".weight", f".lora_{side}.weight"): shape
                for key, (*_, rows, columns) in ((k, s) for k, s in base_shapes.items() if ".experts." in k)
                for side, shape in (("A", [4, columns]), ("B", [rows, 4]))
            }
        (folder / "adapter_config.json").write_text(json.dumps(config))
        write_weights(folder / "adapter_model.safetensors", shapes, copies)
        merged = peft.PeftModel.from_pretrained(fresh, folder).merge_and_unload()
        probes = {key: probe(value) for key, value in revert_weight_conversion(merged, merged.state_dict()).items()}
        # Tensors that the adapter leaves alone are not listed.
        plain = load_file(base / "model.safetensors")
        plain.setdefault("lm_head.weight", plain["model.embed_tokens.weight"])
        probes = {key: value for key, value in probes.items() if value != probe(plain[key])}
        cases[name] = {"family": family, "config": config, "shapes": shapes, "copies": copies, "probes": probes}
    return cases


def main() -> None:
    llama, *wanted = sys.argv[1:]
    OUT.mkdir(exist_ok=True)
    for make in (blocks, families, encoders, presets, adapters):
        if wanted and make.__name__ not in wanted:
            continue
        with tempfile.TemporaryDirectory() as work:
            cases = make(Path(llama).resolve(), Path(work))
        if cases:
            lines = [f"{json.dumps(name)}:{json.dumps(case, separators=(',', ':'))}" for name, case in cases.items()]
            (OUT / f"{make.__name__}.json").write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    main()
