#!/usr/bin/env python3
"""Writes tests/data/pytorch: archives from torch.save, a Llama saved in them, and a nanochat run.

Run make_sentence_piece_cases.py first, since the Llama takes its tokenizer from there.
"""

import argparse
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import tiktoken
import torch
from make_tokenizer_cases import TEXTS
from safetensors.torch import save_file
from tiktoken._educational import bpe_train
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

DATA = Path(__file__).parents[1] / "data"
OUT = DATA / "pytorch"
NANOCHAT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
NANOCHAT_SPECIAL = ["bos", "user_start", "user_end", "assistant_start", "assistant_end"]


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, separators=(",", ":")) + "\n")


def write_views() -> None:
    base = torch.randn(6, 10)
    views = {
        "plain": base,
        "shared": base,
        "rows": base[2:5],
        "columns": base[1:, 3:7],
        "transposed": base.T,
        "permuted": torch.randn(2, 3, 4).bfloat16().permute(2, 0, 1),
        "position_ids": torch.arange(5).expand(1, -1),
        "parameter": torch.nn.Parameter(torch.randn(3).half()),
        "float8": torch.randn(4, 4).to(torch.float8_e4m3fn)[1:],
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }
    torch.save(views, OUT / "views.pt")
    compiled = {"_orig_mod." + name: view for name, view in views.items()}
    torch.save(
        {"step": 1 << 40, "loss": 0.5, "model": compiled, "optimizer": {"lr": [0.1]}},
        OUT / "training.pt",
        pickle_protocol=4,
    )
    save_file({name: view.detach().contiguous().clone() for name, view in views.items()}, OUT / "views.safetensors")
    torch.save({"a": base, "args": argparse.Namespace()}, OUT / "object.pt")
    torch.save({"a": base[0].expand(100, -1)}, OUT / "expanded.pt")
    torch.save({"a": base}, OUT / "old.pt", _use_new_zipfile_serialization=False)
    # What torch.save does only past 4 GiB: sizes and offsets in the ZIP64 fields.
    setattr(zipfile, "ZIP64_LIMIT", 0)  # noqa: B010
    with zipfile.ZipFile(OUT / "views.pt") as source, zipfile.ZipFile(OUT / "zip64.pt", "w") as wide:
        for name in source.namelist():
            wide.writestr(zipfile.ZipInfo(name), source.read(name))


def write_llama(folder: Path) -> dict[str, Any]:
    cases = json.loads((DATA / "text/sentence_piece_cases.json").read_text())
    write_json(folder / "tokenizer.json", cases["tokenizer"] | cases["variants"]["prepend"]["patch"])
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=416, initializer_range=0.3, architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], return_dict=False)
    while True:  # Until both answers start with a space, which only the chat's must lose.
        model = LlamaForCausalLM(config).bfloat16().float()
        model.lm_head.weight[:259] = 0  # Random bytes would not be UTF-8.
        prompts = {"raw": tokenizer.encode("Hello"), "chat": chat}
        ids = {
            kind: model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0].tolist()
            for kind, prompt in prompts.items()
        }
        if all(tokenizer.convert_ids_to_tokens(row[-8]).startswith("▁") for row in ids.values()):
            break
    state = model.bfloat16().state_dict()
    files = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": files})
    raw = tokenizer.decode(ids["raw"][1:]).removeprefix("Hello")
    return {"raw": raw, "chat": tokenizer.decode(ids["chat"][-8:])}


def nanochat_shapes(layers: int, width: int, heads: int, vocabulary: int) -> dict[str, tuple[int, ...]]:
    """Of the SLC2 variant, in which every third layer and the last have attention."""
    square = (width, width)
    attention: dict[str, tuple[int, ...]] = {"c_q": square, "c_k": square, "c_v": square}
    convolution: dict[str, tuple[int, ...]] = {"x_proj": square, "B_proj": square, "conv1d": (width, 1, 3)}
    convolution |= {"alpha_proj": (heads, width), "A_proj": (width // heads, width)}
    shapes: dict[str, tuple[int, ...]] = {"transformer.wte": (vocabulary, width), "lm_head": (vocabulary, width)}
    for i in range(layers):
        mixer = (attention if i % 3 == 1 or i == layers - 1 else convolution) | {"c_proj": square}
        shapes |= {f"transformer.h.{i}.attn.{name}": shape for name, shape in mixer.items()}
        shapes |= {
            f"transformer.h.{i}.mlp.c_fc": (4 * width, width),
            f"transformer.h.{i}.mlp.c_proj": (width, 4 * width),
        }
    return {name + ".weight": shape for name, shape in shapes.items()}


def write_nanochat(folder: Path) -> dict[str, Any]:
    ranks = bpe_train("".join(TEXTS), 400, NANOCHAT_PATTERN, visualise=None)
    special = {f"<|{name}|>": len(ranks) + i for i, name in enumerate(NANOCHAT_SPECIAL)}
    encoding = tiktoken.Encoding("rustbpe", pat_str=NANOCHAT_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    (folder / "tokenizer.pkl").write_bytes(pickle.dumps(encoding))
    state = {name: torch.randn(shape).bfloat16() for name, shape in nanochat_shapes(4, 8, 2, encoding.n_vocab).items()}
    torch.save(state, folder / "model_000650.pt")
    config = {
        "sequence_len": 64,
        "vocab_size": encoding.n_vocab,
        "n_layer": 4,
        "n_head": 2,
        "n_kv_head": 2,
        "n_embd": 8,
    }
    write_json(folder / "meta_000650.json", {"step": 650, "model_config": config})
    texts = [*TEXTS, "<|bos|> is text here"]
    bos, user_start, user_end, assistant_start, _ = special.values()
    return {
        "parameters": sum(tensor.numel() for tensor in state.values()),
        "texts": texts,
        "ids": [encoding.encode_ordinary(text) for text in texts],
        "chat": [bos, user_start, *encoding.encode_ordinary("Be brief.\n\nHello"), user_end, assistant_start],
    }


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name in ("llama", "nanochat"):
        (OUT / name).mkdir(parents=True, exist_ok=True)
    write_views()
    write_json(
        OUT / "expected.json", {"llama": write_llama(OUT / "llama"), "nanochat": write_nanochat(OUT / "nanochat")}
    )


if __name__ == "__main__":
    main()
