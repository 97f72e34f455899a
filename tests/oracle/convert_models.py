"""Small models of every family, and llama.cpp's converter, for the conversion oracles.

Weights follow a formula that tests/convert/models.cpp repeats, so no checkpoint has to be stored.
"""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

DATA = Path(__file__).resolve().parents[1] / "data"
PRESETS = "q8_0 q6_k q5_k_m q5_k_s q5_1 q5_0 q4_k_m q4_k_s q4_1 q4_0 iq4_nl iq4_xs q3_k_l q3_k_m q3_k_s q2_k".split()

SMALL = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}


def config(model_type: str, class_stem: str, **more: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 5e5} | more.pop("rope", {})
    epsilon = "norm_eps" if model_type.startswith("lfm") else "rms_norm_eps"
    names = {"model_type": model_type, "architectures": [class_stem + "ForCausalLM"]}
    return names | SMALL | {"rope_parameters": rope, epsilon: 1e-5} | more


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 1024}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LFM2 = {"layer_types": ["conv", "full_attention"], "conv_L_cache": 3, "tie_word_embeddings": True}
DENSE = {"block_auto_adjust_ff_dim": False, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
LFM3 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "sliding_attention", "full_attention"],
    "head_dim": 32,
    "sliding_window": 8,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
MAMBA2 = {key: value for key, value in SMALL.items() if not re.search("heads|position|intermediate", key)} | {
    "model_type": "mamba2",
    "architectures": ["Mamba2ForCausalLM"],
    "num_heads": 8,
    "head_dim": 16,
    "n_groups": 2,
    "state_size": 32,
}
FAMILIES = {
    "lfm2": config("lfm2", "Lfm2", **LFM2, **DENSE),
    "lfm2_moe": config("lfm2_moe", "Lfm2Moe", **LFM2, **EXPERTS, num_dense_layers=1),
    "llama": config("llama", "Llama", rope={"rope_type": "llama3"} | LLAMA3, attention_bias=True),
    "qwen2": config("qwen2", "Qwen2", rope=YARN),
    "qwen3": config("qwen3", "Qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3_moe": config("qwen3_moe", "Qwen3Moe", head_dim=16, **EXPERTS),
    "lfm3": config("lfm3", "Lfm3", **LFM3),
    "qwen3_5": config("qwen3_5_text", "Qwen3_5", **DELTA),
    "qwen3_5_moe": config("qwen3_5_moe_text", "Qwen3_5Moe", **DELTA, **EXPERTS, shared_expert_intermediate_size=64),
    "mamba2": MAMBA2,
    "mistral": config("mistral", "Mistral", sliding_window=8),
}
# llama.cpp of August 2026 can neither write nor load these.
NEWER_THAN_LLAMA = {"lfm3"}


def noise(name: str, count: int) -> np.ndarray:
    """Integers from -128 to 127."""
    seed = 0
    for byte in name.encode():
        seed = (seed * 31 + byte) % 2**32
    golden = np.uint64(0x9E3779B97F4A7C15)
    bits = (np.arange(count, dtype=np.uint64) + np.uint64(seed << 20)) * golden
    return (((bits ^ bits >> np.uint64(32)) * golden) >> np.uint64(56)).astype(np.int64) - 128


def write_weights(path: Path, shapes: dict[str, list[int]], copies: dict[str, str]) -> None:
    """A tensor in `copies` takes the values of the one named there."""
    tensors = {}
    for name, shape in shapes.items():
        levels = noise(copies.get(name, name), int(np.prod(shape))).reshape(shape)
        values = 1 + (levels >> 2) / 128 if "norm" in name else levels / 512
        tensors[name] = torch.from_numpy(values).to(torch.bfloat16)
    save_file(tensors, path, {"format": "pt"})


def write_description(folder: Path, settings: dict[str, Any]) -> dict[str, list[int]]:
    """Writes all but the weights, and returns the names and shapes that transformers saves."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    for name in ("tokenizer.json", "chat_template.jinja"):
        shutil.copy(DATA / "tiny-lfm2" / name, folder)
    # Qwen's tokenizer class adds an unknown token unless it is given one.
    tokenizer = json.loads((DATA / "tiny-lfm2/tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"unk_token": tokenizer["pad_token"]}))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    state = {name: value for name, value in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: list(value.shape) for name, value in revert_weight_conversion(model, state).items()}


def write_model(folder: Path, settings: dict[str, Any]) -> dict[str, list[int]]:
    shapes = write_description(folder, settings)
    write_weights(folder / "model.safetensors", shapes, {})
    return shapes


def load(folder: Path) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def reference_gguf(llama: Path, folder: Path, out: Path, *options: str) -> None:
    """llama.cpp's converter knows tokenizers by hash, so it is told the name of ours."""
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda self, tokenizer: "lfm2"
    sys.argv = ["convert", str(folder), "--outtype", "bf16", "--outfile", str(out), *options]
    if "qwen3_5" in (folder / "config.json").read_text():
        sys.argv.append("--no-mtp")
    runpy.run_path(str(llama / "convert_hf_to_gguf.py"), run_name="__main__")
