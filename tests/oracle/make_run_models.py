"""Write a very small random model of each family, with the logits and greedy tokens that transformers gives it.

    python tests/oracle/make_run_models.py tests/data/run

Norms, taps and biases are random too, so that each one moves the logits. Sizes are no multiple of a vector.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

PROMPT_TOKENS = 75  # More than one page of the cache.
GREEDY_TOKENS = 12
COMMON: dict[str, Any] = {
    "vocab_size": 53,
    "hidden_size": 40,
    "intermediate_size": 36,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
LFM2: dict[str, Any] = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "norm_eps": 0.01,
}
EXPERTS: dict[str, Any] = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
LFM3: dict[str, Any] = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "sliding_attention", "full_attention", "conv"],
    "head_dim": 12,
    "sliding_window": 9,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
DELTA: dict[str, Any] = {
    "layer_types": ["full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 7,
}
MAMBA2: dict[str, Any] = {"num_heads": 4, "head_dim": 20, "n_groups": 2, "state_size": 7, "chunk_size": 32}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "lfm2": ("lfm2", LFM2 | {"intermediate_size": 50, "block_multiple_of": 12, "conv_L_cache": 4}),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "llama": (
        "llama",
        {
            "attention_bias": True,
            "head_dim": 18,
            "rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 4, "rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 6,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
        },
    ),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_unnormalized": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "lfm3": ("lfm3", LFM3),
    "qwen3_5": ("qwen3_5_text", DELTA | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        DELTA
        | EXPERTS
        | {"shared_expert_intermediate_size": 10, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "mamba2": ("mamba2", MAMBA2),
    "mistral": ("mistral", {"sliding_window": 9, "rope_parameters": YARN}),
    "nanochat": ("nanochat", {"final_logit_softcapping": 3.0, "rope_parameters": YARN}),
}


def random_like(name: str, tensor: torch.Tensor) -> torch.Tensor:
    values = torch.randn(tensor.shape)
    if name.endswith("A_log"):  # Some heads remember for several chunks.
        return values - 3
    if "norm" in name:
        return 1 + 0.3 * values
    return values * (0.3 if tensor.dim() == 1 else 1.5 / tensor.shape[-1] ** 0.5)


def write_model(folder: Path, model_type: str, settings: dict[str, Any]) -> None:
    common = {key: COMMON[key] for key in list(COMMON)[:4]} if model_type == "mamba2" else COMMON
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(common | settings)))
    for name, tensor in model.state_dict().items():
        tensor.copy_(random_like(name, tensor))
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = torch.randint(COMMON["vocab_size"], (PROMPT_TOKENS,))
    logits, sequence = model(ids[None]).logits[0], ids
    for _ in range(GREEDY_TOKENS):
        sequence = torch.cat([sequence, model(sequence[None]).logits[0, -1].argmax()[None]])
    expected = {"ids": ids.float(), "logits": logits, "greedy": sequence[PROMPT_TOKENS:].float()}
    save_file(expected, folder.with_suffix(".safetensors"))


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, (model_type, settings) in MODELS.items():
        write_model(Path(sys.argv[1]) / name, model_type, settings)


if __name__ == "__main__":
    main()
