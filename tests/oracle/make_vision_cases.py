"""Write two very small random LFM2-VL models and some images, with what transformers makes of them.

    python tests/oracle/make_vision_cases.py tests/data/vision

It needs torchvision and Pillow. Norms and biases are random too, so that each one moves the logits.
"""

import json
import struct
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    Lfm2VlConfig,
    Lfm2VlImageProcessor,
    Lfm2VlProcessor,
    PreTrainedTokenizerFast,
)
from transformers.image_utils import SizeDict, load_image

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|pad|>", "<|startoftext|>", "<|im_end|>", "<|im_start|>", "<image>"]
SPECIAL += ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
SPECIAL += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 10 // row + 1)]
TEMPLATE = (
    "{{- bos_token -}}{%- for turn in messages -%}"
    "{{- '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>\\n' -}}{%- endfor -%}"
    "{{- '<|im_start|>assistant\\n' if add_generation_prompt -}}"
)
TEXT: dict[str, Any] = {
    "vocab_size": 296,
    "hidden_size": 32,
    "intermediate_size": 32,
    "block_auto_adjust_ff_dim": False,
    "num_hidden_layers": 2,
    "layer_types": ["conv", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
TOWER = {"num_hidden_layers": 2, "intermediate_size": 44, "patch_size": 4, "num_patches": 36, "layer_norm_eps": 0.01}
TILING = {"encoder_patch_size": 4, "tile_size": 32, "max_tiles": 6, "min_image_tokens": 4, "max_image_tokens": 16}
# For each: the wrapper's config, the tower's, and the image processor's.
MODELS: dict[str, tuple[dict[str, Any], ...]] = {
    "plain": (
        {"projector_use_layernorm": False},
        {"hidden_size": 32, "num_attention_heads": 2, "vision_use_head": False},
        {},
    ),
    "normed": (
        {"projector_bias": False, "tie_word_embeddings": False},
        {"hidden_size": 21, "num_attention_heads": 3},
        {"resample": 3, "use_thumbnail": False, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]},
    ),
}
PROMPTS = {
    "small": (["small.png"], "<image>What is it?"),
    "tiled": (["wide.jpg"], "<image>What is it?"),
    "two": (["wide.jpg", "small.png"], "Is <image> like <image>?"),
}
KEPT_ROWS = 8
GREEDY_TOKENS = 6
SIZES = [(1, 1), (15, 4000), (48, 80), (80, 48), (256, 256), (640, 480), (736, 720), (752, 720), (800, 800)]
SIZES += [(1024, 512), (1100, 1100), (1600, 1600), (1920, 1080), (3024, 4032), (9000, 300), (5000, 17)]


def make_tokenizer() -> PreTrainedTokenizerFast:
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "is", "it"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("i", "s"), ("i", "t")]))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(f"{SPECIAL[1]} $A", special_tokens=[(SPECIAL[1], 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=SPECIAL[0], bos_token=SPECIAL[1], eos_token=SPECIAL[2]
    )


def write_model(
    folder: Path, wrapper: dict[str, Any], text: dict[str, Any], tower: dict[str, Any], tiling: dict[str, Any]
) -> None:
    text = text | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text["tie_word_embeddings"] = wrapper.get("tie_word_embeddings", True)
    config = Lfm2VlConfig(text_config=text, vision_config=tower, image_token_id=SPECIAL.index("<image>"), **wrapper)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape) * (0.3 if tensor.dim() == 1 else 1.5 / tensor.shape[-1] ** 0.5)
        tensor.copy_(values + 1 if "norm" in name and name.endswith("weight") else values)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    Lfm2VlProcessor(Lfm2VlImageProcessor(**tiling), make_tokenizer(), chat_template=TEMPLATE).save_pretrained(folder)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), separators=(",", ":")))


def add_model_level(folder: Path) -> None:
    """Gives the tower's tensors the names that the released checkpoints have."""
    path = folder / "model.safetensors"
    tensors = {k.replace("vision_tower.", "vision_tower.vision_model."): v.clone() for k, v in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


def answer(folder: Path, images: list[Path], text: str, greedy: int = GREEDY_TOKENS) -> dict[str, torch.Tensor]:
    processor = AutoProcessor.from_pretrained(folder)
    model, loading = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    prompt = processor.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    inputs = processor(images=[[load_image(str(path)) for path in images]], text=[prompt], return_tensors="pt")
    features = model.model.get_image_features(**{key: inputs[key] for key in Lfm2VlImageProcessor.model_input_names})
    logits = model(**inputs).logits[0]
    ids = model.generate(**inputs, max_new_tokens=greedy, do_sample=False, eos_token_id=None)[0]
    return {
        "ids": inputs["input_ids"][0].float(),
        "embeddings": torch.cat(list(features.pooler_output)),
        "logits": logits[-KEPT_ROWS:].clone(),
        "greedy": ids[len(logits) :].float(),
    }


def picture(width: int, height: int) -> Image.Image:
    """Slopes with noise, and hard edges at which a filter overshoots."""
    y, x = np.mgrid[:height, :width]
    planes = [255 * x // width, 255 * ((x // 7 + y // 5) % 2), (x * x + 3 * y * y) // 9 % 256]
    noise = np.random.default_rng(0).integers(-12, 12, (height, width, 3))
    return Image.fromarray((np.stack(planes, -1) + noise).clip(0, 255).astype(np.uint8))


def write_png(
    path: Path, size: tuple[int, int], depth: int, colour: int, rows: list[np.ndarray], interlaced: bool
) -> None:
    """For the kinds that Pillow reads but cannot write."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *size, depth, colour, 0, 0, interlaced),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_kinds(folder: Path) -> dict[str, torch.Tensor]:
    folder.mkdir(parents=True, exist_ok=True)
    image = picture(13, 9)
    clear = image.copy()
    clear.putalpha(image.getchannel("B"))
    kinds: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "baseline.jpg": (image, {}),
        "progressive.jpg": (image, {"progressive": True, "subsampling": 1}),
        "grey.jpg": (image.convert("L"), {}),
        "cmyk.jpg": (Image.merge("CMYK", clear.split()), {}),
        "grey.png": (image.convert("L"), {}),
        "one-bit.png": (image.convert("1"), {}),
        "palette.png": (image.quantize(11), {"transparency": 3}),
        "alpha.png": (clear, {}),
        "grey-alpha.png": (clear.convert("LA"), {}),
    }
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif.endian = "<" if orientation % 2 else ">"
        exif[0x10F], exif[0x112] = "camera", orientation
        kinds[f"turned-{orientation}.{'jpg' if orientation > 4 else 'png'}"] = (image, {"exif": exif})
    for name, (kind, options) in kinds.items():
        kind.save(folder / name, **options)
    pixels = np.array(image)
    deep = (pixels.astype(np.uint16) * 256 + pixels[::-1]).astype(">u2")
    write_png(folder / "deep.png", image.size, 16, 2, list(deep), False)
    write_png(folder / "deep-grey.png", image.size, 16, 0, list(deep[..., 0]), False)
    passes = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    rows = [row for top, down, left, across in passes for row in pixels[top::down, left::across]]
    write_png(folder / "interlaced.png", image.size, 8, 2, rows, True)
    expected = {path.name: np.array(load_image(str(path))) for path in folder.iterdir()}
    expected["deep-grey.png"] = pixels[..., [0, 0, 0]]  # Pillow clips this kind to white.
    return {name: torch.tensor(values).contiguous() for name, values in expected.items()}


def resized(path: Path) -> dict[str, torch.Tensor]:
    pixels = torch.tensor(np.array(load_image(str(path)))).permute(2, 0, 1).contiguous()
    return {
        f"resized/{kind}/{width}": Lfm2VlImageProcessor()
        .resize(pixels, SizeDict(height=height, width=width), resample=kind)
        .permute(1, 2, 0)
        .contiguous()
        for kind in (1, 2, 3)
        for width, height in ((8, 31), (37, 5))
    }


def tilings() -> torch.Tensor:
    """For each size: that, the tiles across and down, and the size of the whole, under the default settings."""
    rows = []
    for width, height in SIZES:
        result = Lfm2VlImageProcessor()(Image.new("RGB", (width, height)), return_row_col_info=True, do_pad=True)
        rows.append([width, height, result["image_cols"][0], result["image_rows"][0], *result["image_sizes"][0][::-1]])
    return torch.tensor(rows).float()


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    out = Path(sys.argv[1])
    expected = {f"kinds/{name}": pixels for name, pixels in write_kinds(out / "kinds").items()}
    picture(27, 19).save(out / "small.png")
    picture(110, 70).save(out / "wide.jpg")
    expected |= resized(out / "small.png") | {"tilings": tilings()}
    for name, (wrapper, tower, tiling) in MODELS.items():
        write_model(out / name, wrapper | {"projector_hidden_size": 24}, TEXT, TOWER | tower, TILING | tiling)
        if name == "normed":  # As transformers 4 saved it.
            add_model_level(out / name)
            path = out / name / "processor_config.json"
            config = json.loads(path.read_text())
            (out / name / "preprocessor_config.json").write_text(json.dumps(config.pop("image_processor"), indent=2))
            path.write_text(json.dumps(config, indent=2))
        for case, (images, text) in PROMPTS.items():
            result = answer(out / name, [out / image for image in images], text)
            expected |= {f"{name}/{case}/{key}": value for key, value in result.items() if key != "embeddings"}
            if case == "small":
                expected[f"{name}/embeddings"] = result["embeddings"]
    save_file(expected, out / "expected.safetensors")


if __name__ == "__main__":
    main()
