"""Write very small random nanochat runs, with and without the SLC2 mixer, and what a pass over a text gives.

    python tests/oracle/make_slc2_models.py

transformers has no SLC2, so the pass is written out here. It keeps no cache, as in training.
Run make_pytorch_cases.py first, since the run that it writes gets its logits here too.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn import functional

DATA = Path(__file__).parents[1] / "data"
PROMPT_TOKENS = 75
GREEDY_TOKENS = 12
COMMON = {"sequence_len": 2048, "vocab_size": 53, "n_layer": 4, "n_head": 2, "n_kv_head": 2, "n_embd": 36}
# Each has its config, the width of its feed-forward, and the layers that convolve.
MODELS: dict[str, tuple[dict[str, Any], int, list[int]]] = {
    "nanochat_run": (COMMON | {"n_layer": 2, "n_kv_head": 1}, 144, []),
    "slc2": (COMMON, 144, [0, 2]),
    "slc2_normed": (COMMON | {"n_kernel": 4, "slc_rate": 4, "n_head": 6, "conv_output_norm": True}, 50, [0, 2]),
}
Weights = dict[str, torch.Tensor]


def rms(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:])


def attend(x: torch.Tensor, weights: Weights, size: int) -> torch.Tensor:
    angles = torch.outer(torch.arange(len(x)).float(), 1 / 10000 ** (torch.arange(0, size, 2) / size))
    turns = torch.complex(angles.cos().bfloat16().float(), -angles.sin().bfloat16().float())

    def heads(name: str) -> torch.Tensor:
        return (x @ weights[name].T).unflatten(-1, (-1, size)).transpose(0, 1)

    def placed(name: str) -> torch.Tensor:
        turned = torch.complex(*heads(name).chunk(2, -1)) * turns
        return rms(torch.cat([turned.real, turned.imag], -1))

    mixed = functional.scaled_dot_product_attention(
        placed("attn.c_q"), placed("attn.c_k"), heads("attn.c_v"), is_causal=True, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1)


def convolve(x: torch.Tensor, weights: Weights) -> torch.Tensor:
    by_head, within_head = functional.silu(x @ weights["attn.alpha_proj"].T), x @ weights["attn.A_proj"].T
    gated = functional.silu(torch.einsum("th,td->thd", by_head, within_head)).flatten(1) * (
        x @ weights["attn.x_proj"].T
    )
    taps = weights["attn.conv1d"]
    filtered = functional.conv1d(functional.pad(gated.T, (taps.shape[-1] - 1, 0)), taps, groups=len(taps)).T
    return (x @ weights["attn.B_proj"].T) * functional.silu(filtered)


def forward(state: Weights, config: dict[str, Any], ids: torch.Tensor) -> torch.Tensor:
    state = {name.removesuffix(".weight"): tensor.float() for name, tensor in state.items()}
    x = rms(state["transformer.wte"][ids])
    for layer in range(config["n_layer"]):
        stem = f"transformer.h.{layer}."
        weights = {name.removeprefix(stem): tensor for name, tensor in state.items()}
        if "attn.c_q" in weights:
            mixed = attend(rms(x), weights, config["n_embd"] // config["n_head"])
        else:
            mixed = convolve(rms(x), weights)
            mixed = rms(mixed) if config.get("conv_output_norm") else mixed
        x = x + mixed @ weights["attn.c_proj"].T
        x = x + (rms(x) @ weights["mlp.c_fc"].T).relu().square() @ weights["mlp.c_proj"].T
    return 15 * torch.tanh(rms(x) @ state["lm_head"].T / 15)


def random_state(config: dict[str, Any], inner: int, convolving: list[int]) -> Weights:
    width, heads = config["n_embd"], config["n_head"]
    square, keys = [width, width], [width // heads * config["n_kv_head"], width]
    attention = {"c_q": square, "c_k": keys, "c_v": keys}
    convolution = {"x_proj": square, "B_proj": square, "conv1d": [width, 1, config.get("n_kernel", 3)]}
    convolution |= {"alpha_proj": [heads, width], "A_proj": [width // heads, width]}
    shapes = {name: [config["vocab_size"], width] for name in ("transformer.wte", "lm_head")}
    for layer in range(config["n_layer"]):
        mixer = (convolution if layer in convolving else attention) | {"c_proj": square}
        own = {"attn." + name: shape for name, shape in mixer.items()}
        own |= {"mlp.c_fc": [inner, width], "mlp.c_proj": [width, inner]}
        shapes |= {f"transformer.h.{layer}.{name}": shape for name, shape in own.items()}
    state = {name + ".weight": torch.randn(shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    state["lm_head.weight"] *= 5  # So that the cap matters.
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def write_results(folder: Path, ids: torch.Tensor) -> None:
    state = torch.load(next(folder.glob("model_*.pt")))
    config = json.loads(next(folder.glob("meta_*.json")).read_text())["model_config"]
    sequence = ids
    for _ in range(GREEDY_TOKENS):
        sequence = torch.cat([sequence, forward(state, config, sequence)[-1].argmax()[None]])
    results = {"ids": ids.float(), "logits": forward(state, config, ids), "greedy": sequence[len(ids) :].float()}
    save_file(results, folder.with_suffix(".safetensors"))


def main() -> None:
    torch.manual_seed(0)
    for name, (config, inner, convolving) in MODELS.items():
        folder = DATA / "run" / name
        folder.mkdir(exist_ok=True)
        torch.save(random_state(config, inner, convolving), folder / "model_000001.pt")
        (folder / "meta_000001.json").write_text(json.dumps({"step": 1, "model_config": config}) + "\n")
        write_results(folder, torch.randint(config["vocab_size"], (PROMPT_TOKENS,)))
    chat = json.loads((DATA / "pytorch/expected.json").read_text())["nanochat"]["chat"]
    write_results(DATA / "pytorch/nanochat", torch.tensor(chat))


if __name__ == "__main__":
    main()
