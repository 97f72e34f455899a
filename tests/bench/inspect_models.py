"""Headers over file holes for the inspect benchmark, with the tensor names and shapes of real models."""

import json
import math
import struct
from pathlib import Path

Shapes = dict[str, tuple[int, ...]]


def swiglu(prefix: str, names: tuple[str, str, str], hidden: int, width: int) -> Shapes:
    gate, up, down = (f"{prefix}.{name}.weight" for name in names)
    return {gate: (width, hidden), up: (width, hidden), down: (hidden, width)}


def lfm_24b() -> tuple[Shapes, dict[str, object]]:
    """LFM2.5-24B-A2B: 7,610 tensors."""
    d, names = 2048, ("w1", "w3", "w2")
    shapes: Shapes = {"model.embed_tokens.weight": (128000, d), "model.embedding_norm.weight": (d,)}
    for i in range(40):
        layer: Shapes = {"operator_norm.weight": (d,), "ffn_norm.weight": (d,)}
        if i % 4 == 2:
            layer |= {f"self_attn.{n}_proj.weight": (512 if n in "kv" else d, d) for n in ("q", "k", "v", "out")}
            layer |= {f"self_attn.{n}_layernorm.weight": (64,) for n in "qk"}
        else:
            layer |= {"conv.in_proj.weight": (3 * d, d), "conv.conv.weight": (d, 1, 3), "conv.out_proj.weight": (d, d)}
        if i < 2:
            layer |= swiglu("feed_forward", names, d, 11776)
        else:
            layer |= {"feed_forward.gate.weight": (64, d), "feed_forward.expert_bias": (64,)}
            for expert in range(64):
                layer |= swiglu(f"feed_forward.experts.{expert}", names, d, 1536)
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes, {"model_type": "lfm2_moe", "num_hidden_layers": 40, "num_experts_per_tok": 4}


def deepseek_v3() -> tuple[Shapes, dict[str, object]]:
    """DeepSeek-V3 without scales or its prediction layer: 45,395 tensors."""
    d, names = 7168, ("gate_proj", "up_proj", "down_proj")
    attention: Shapes = {
        "q_a_proj": (1536, d),
        "q_a_layernorm": (1536,),
        "q_b_proj": (24576, 1536),
        "kv_a_proj_with_mqa": (576, d),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (32768, 512),
        "o_proj": (d, 16384),
    }
    shapes: Shapes = {"model.embed_tokens.weight": (129280, d), "lm_head.weight": (129280, d)}
    shapes["model.norm.weight"] = (d,)
    for i in range(61):
        layer: Shapes = {"input_layernorm.weight": (d,), "post_attention_layernorm.weight": (d,)}
        layer |= {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
        if i < 3:
            layer |= swiglu("mlp", names, d, 18432)
        else:
            layer |= {"mlp.gate.weight": (256, d), "mlp.gate.e_score_correction_bias": (256,)}
            for expert in ["shared_experts", *(f"experts.{n}" for n in range(256))]:
                layer |= swiglu(f"mlp.{expert}", names, d, 2048)
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes, {"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_experts_per_tok": 8}


def write_hollow(path: Path, header: bytes, data_bytes: int) -> None:
    with path.open("wb") as out:
        out.write(header)
        out.truncate(len(header) + data_bytes)


def write_shards(folder: Path, shapes: Shapes, config: dict[str, object], count: int) -> None:
    folder.mkdir(exist_ok=True)
    names, weight_map = sorted(shapes), {}
    for shard in range(count):
        file, header, end = f"model-{shard + 1:05}-of-{count:05}.safetensors", {}, 0
        for name in names[shard * len(names) // count : (shard + 1) * len(names) // count]:
            begin, end = end, end + 2 * math.prod(shapes[name])
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [begin, end]}
            weight_map[name] = file
        text = json.dumps(header, separators=(",", ":")).encode()
        write_hollow(folder / file, struct.pack("<Q", len(text)) + text, end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))
    (folder / "config.json").write_text(json.dumps(config))


def write_gguf(folder: Path, header_bytes: int) -> int:
    """One embedding behind a vocabulary that fills about `header_bytes`. Returns the header's exact size."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    count = header_bytes // 16
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 2)
    header += string("general.architecture") + struct.pack("<I", 8) + string("llama")
    header += string("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, count)
    header += b"".join(string(f"{i:08}") for i in range(count))
    header += string("token_embd.weight") + struct.pack("<IQQIQ", 2, 1024, count, 1, 0)
    header += bytes(-len(header) % 32)
    folder.mkdir()
    write_hollow(folder / "model.gguf", header, 2 * 1024 * count)
    return len(header)
