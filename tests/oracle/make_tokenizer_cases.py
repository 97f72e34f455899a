#!/usr/bin/env python3
"""Writes tests/data/text/tokenizer_cases.json: ids from `tokenizers` for variants of one small tokenizer."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "",
    "Hello world, it's THEY'RE we'll I'M 'ſ don't",
    "a  b   c\t\td \t e    ",
    "  lead\n\n\n  next \n \n\tend\n",
    "one\r\ntwo\r\n\r\n three!\r\n\rfour",
    "1 12 123 1234 12345 3.14159 x42y ٣٤٥٦ ½²",
    "東京は日本の首都です。 한국어 中文，标点",
    "🙂🙂 👩‍👩‍👧 🇯🇵 ok",
    "cafe\u0301 café A\u030a \u212b \u1112\u1161\u11ab q\u0323\u0307 हिन्दी",
    "no\u00a0break\u3000wide \u180e\u180e x\u2028y\x85z \x1c\x00\x7f",
    "<s>user\nhi</s><s></s> <s <s>> </s",
    "a <left> b <right>  c <left><right> <left>",
    "word swordfish word_ (word) éword word",
    "<tag><tag>> <ta re\u0301sume\u0301 résumé<s>",
    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa ============= unmerged\nunmerged",
]
WORD, TAIL = r"[^\r\n\p{L}\p{N}]?", r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + WORD
PATTERNS = {
    "llama3": START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + TAIL,
    "llama3_respelt": r"'(?i:[sdmt]|ll|ve|re)|"
    + WORD
    + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s",
    "qwen2": START + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + TAIL,
    "qwen35": START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + TAIL,
    "with_gaps": r"\p{Lu}\p{Ll}*|\d\d",
    # What follows means other things to PCRE2 than to Oniguruma.
    "counts": r"\p{N}{1,3}+|(l|é){2}?o|a{,3}=",
    "escapes": r"\h+|\v|\p{Han}+|\u0077\x6f",
    "words": r"\b\w{2}|[^\w]\W\B",
    "empty_matches": r"a*|\d",
}


def byte_level(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def sequence(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def split(name: str) -> dict[str, Any]:
    step = {"type": "Split", "pattern": {"Regex": PATTERNS[name]}, "behavior": "Isolated", "invert": False}
    return sequence(step, byte_level(False))


def base_tokenizer() -> dict[str, Any]:
    """Trained on the unsplit texts, so that its merges cross every boundary that a wrong split would miss."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=7,
        show_progress=False,
    )
    tokenizer.train_from_iterator([text.replace("s>", "") for text in TEXTS], trainer)
    base = json.loads(tokenizer.to_str())
    base["model"]["vocab"]["unmerged"] = len(base["model"]["vocab"])  # No merge builds it.
    return base


def variants(base: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each is a JSON merge patch."""
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    rules = {"<left>": "lstrip", "<right>": "rstrip", "word": "single_word", "re\u0301sume\u0301": "normalized"}
    rules |= {"<tag>": "", "<tag>>": "", "g><t": "normalized"}
    added, next_id = list(base["added_tokens"]), len(base["model"]["vocab"])
    for text, rule in rules.items():
        token_id = base["model"]["vocab"].get(text, next_id)
        next_id += token_id == next_id
        added.append({"id": token_id, "content": text} | {flag: flag == rule for flag in flags})
    ends = [{"SpecialToken": {"id": token, "type_id": 0}} for token in ("<s>", "</s>")]
    single = [ends[0], {"Sequence": {"id": "A", "type_id": 0}}, ends[1]]
    special = {token: {"id": token, "ids": [i], "tokens": [token]} for i, token in enumerate(("<s>", "</s>"))}
    processor = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
    nfc = {"normalizer": {"type": "NFC"}}
    # GPT-NeoX adds runs of spaces, the longest first.
    runs = [{"id": len(base["model"]["vocab"]) + i, "content": " " * (4 - i)} for i in range(3)]
    neox = base["added_tokens"] + [run | {flag: flag == "normalized" for flag in flags} for run in runs]
    return {name: split(name) for name in PATTERNS} | {
        "neox": {"pre_tokenizer": byte_level(True), "added_tokens": neox} | nfc,
        "gpt2": {"pre_tokenizer": byte_level(True)},
        "smollm": sequence({"type": "Digits", "individual_digits": True}, byte_level(True)),
        "digit_runs": sequence({"type": "Digits", "individual_digits": False}, byte_level(False)),
        "nfc": split("qwen2") | nfc,
        "ignore_merges": split("llama3") | {"model": {"ignore_merges": True}},
        "added_rules": split("llama3") | nfc | {"added_tokens": added},
        "bos_and_eos": split("llama3")
        | {"post_processor": {"type": "Sequence", "processors": [byte_level(True), processor]}},
    }


def main() -> None:
    base = base_tokenizer()
    cases = {}
    for name, patch in variants(base).items():
        patched = base | patch | {"model": base["model"] | patch.get("model", {})}
        tokenizer = Tokenizer.from_str(json.dumps(patched))
        cases[name] = {"patch": patch, "ids": [tokenizer.encode(text).ids for text in TEXTS]}
    content = json.dumps(
        {"texts": TEXTS, "tokenizer": base, "variants": cases}, ensure_ascii=False, separators=(",", ":")
    )
    (Path(__file__).parents[1] / "data/text/tokenizer_cases.json").write_text(content + "\n")


if __name__ == "__main__":
    main()
