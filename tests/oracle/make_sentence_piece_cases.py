#!/usr/bin/env python3
"""Writes tests/data/text/sentence_piece_cases.json: sentencepiece and `tokenizers` on one small vocabulary."""

import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
from make_tokenizer_cases import TEXTS as COMMON_TEXTS
from tokenizers import Tokenizer, decoders, models, processors
from transformers.tokenization_utils_base import generate_merges

TEXTS = [*COMMON_TEXTS, " ", " one", "▁one ▁ two", "<s> one</s>two<0x41>", "x" + " " * 11 + "y", "a<new> b <new>c"]
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}


def train() -> sentencepiece.SentencePieceProcessor:
    """With Llama 2's options. The rarest characters get no token, and so fall back to bytes."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.replace("s>", "").replace("\0", "") for text in TEXTS if text),
        model_writer=model,
        model_type="bpe",
        vocab_size=416,
        byte_fallback=True,
        character_coverage=0.98,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def base_tokenizer(pieces: list[str], scores: list[float]) -> dict[str, Any]:
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    merges = generate_merges(vocabulary, dict(zip(pieces, scores, strict=True)))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return json.loads(tokenizer.to_str())


def variants(base: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each is a JSON merge patch."""

    def metaspace(**settings: Any) -> dict[str, Any]:
        return {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"} | settings}

    new = {"id": len(base["model"]["vocab"]), "content": "<new>", "special": False}
    added = {
        "added_tokens": [
            token | {"normalized": True} for token in [*base["added_tokens"], base["added_tokens"][0] | new]
        ]
    }
    unstripped = {"decoder": base["decoder"] | {"decoders": base["decoder"]["decoders"][:-1]}}
    return {
        "prepend": {"normalizer": PREPEND},
        "prepend_normalized": {"normalizer": PREPEND} | added,
        "replace": {"normalizer": REPLACE} | unstripped,
        "first": metaspace(prepend_scheme="first", split=False),
        "first_normalized": metaspace(prepend_scheme="first", split=False) | added,
        "always": metaspace(prepend_scheme="always", split=False),
        "never": metaspace(prepend_scheme="never", split=False) | unstripped,
        "splitting": metaspace(add_prefix_space=True),
    }


def main() -> None:
    trained = train()
    pieces = [trained.id_to_piece(i) for i in range(len(trained))]
    scores = [trained.get_score(i) for i in range(len(trained))]
    base, cases = base_tokenizer(pieces, scores), {}
    for name, patch in variants(base).items():
        tokenizer = Tokenizer.from_str(json.dumps(base | patch))
        ids = [tokenizer.encode(text).ids for text in TEXTS]
        decoded = [tokenizer.decode(row[1:], skip_special_tokens=False) for row in ids]
        cases[name] = {"patch": patch, "ids": ids, "decoded": decoded}
    own = {"pieces": pieces, "scores": scores, "ids": [trained.encode(text) for text in TEXTS]}
    content = {"texts": TEXTS, "tokenizer": base, "variants": cases, "sentencepiece": own}
    path = Path(__file__).parents[1] / "data/text/sentence_piece_cases.json"
    path.write_text(json.dumps(content, ensure_ascii=False, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
