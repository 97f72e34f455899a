#!/usr/bin/env python3
"""Trains the LFM2 chat model of tests/data/tiny-lfm2, in a few minutes on one core: train_tiny_model.py OUT"""

import json
import math
import random
import sys
from pathlib import Path
from typing import Any

import torch
from tiny_model_text import FACTS, document
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, Lfm2Config

STEPS, TOKENS_PER_STEP, PEAK_RATE, VOCABULARY = 1400, 1024, 1.5e-3, 1024
PAD, BOS, EOS = SPECIAL = ["<|pad|>", "<|startoftext|>", "<|im_end|>"]
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = r"""{{- bos_token -}}
{%- for turn in messages -%}
    {{- "<|im_start|>" ~ turn.role ~ "\n" ~ turn.content ~ "<|im_end|>\n" -}}
{%- endfor -%}
{{- "<|im_start|>assistant\n" if add_generation_prompt -}}
"""


def write_tokenizer(out: Path, rng: random.Random) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    special = [*SPECIAL, "<|im_start|>"]
    texts = [document(rng) for _ in range(3000)]
    for token in special:
        texts = [part for text in texts for part in text.split(token)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 1)])
    tokenizer.save(str(out / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": PAD, "bos_token": BOS, "eos_token": EOS}
    (out / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (out / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer


def batch(tokenizer: Tokenizer, rng: random.Random) -> torch.Tensor:
    """Mostly short rows, which start as a prompt does; now and then a long one, for the far positions."""
    length = rng.choice([128, 128, 128, 256, 256, 512, 1024])
    rows = []
    for _ in range(TOKENS_PER_STEP // length):
        row: list[int] = []
        while len(row) < length:
            row += tokenizer.encode(document(rng), add_special_tokens=False).ids
        rows.append(row[:length])
    return torch.tensor(rows)


def train(out: Path, tokenizer: Tokenizer, rng: random.Random) -> None:
    config = Lfm2Config.from_dict(
        {
            "vocab_size": VOCABULARY,
            "hidden_size": 256,
            "intermediate_size": 512,
            "block_auto_adjust_ff_dim": False,
            "num_hidden_layers": 4,
            "layer_types": ["conv", "full_attention"] * 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 2048,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
    )
    model = AutoModelForCausalLM.from_config(config)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=PEAK_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 0.51 + 0.49 * math.cos(math.pi * step / STEPS))
    )
    for step in range(STEPS):
        ids = batch(tokenizer, rng)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(out)


def report(out: Path) -> None:
    """Asks the saved model every question that it was taught."""
    model: Any = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(out)
    right = []
    for *questions, answer in (fact.split("|") for fact in FACTS.splitlines()):
        for question in questions:
            chat = [{"role": "user", "content": question}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
            reply = tokenizer.decode(model.generate(ids, max_new_tokens=80)[0, ids.shape[1] :])
            right.append(reply == answer + EOS)
            if not right[-1]:
                print(f"wrong: {question} {reply}")
    print(f"{sum(right)} of {len(right)} answers are exact")


def main() -> None:
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = random.Random(0)
    train(out, write_tokenizer(out, rng), rng)
    report(out)


if __name__ == "__main__":
    main()
