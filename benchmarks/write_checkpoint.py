"""Write a checkpoint of a published model's shape with seeded random weights, which any engine can load offline."""

import argparse
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file
from shapes import SHAPES, Config, Shape
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

Sizes = dict[str, tuple[int, ...]]  # Of tensors, by name.
Tensors = dict[str, torch.Tensor]  # By what follows "weight" in their names.

_THREADS = 12
_FP8_MAX = 448
# Counted from the vocabulary's end, where Qwen has them.
_VISION_TOKENS = {
    "vision_start_token_id": ("<|vision_start|>", -284), "vision_end_token_id": ("<|vision_end|>", -283),
    "image_token_id": ("<|image_pad|>", -281), "video_token_id": ("<|video_pad|>", -280),
}  # fmt: skip
_CHAT_TEMPLATE = (
    "{% for message in messages %}w3 {% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }} "
    "{% endfor %}w4 {% endfor %}"
)
_PREPROCESSOR = {
    "processor_class": "Qwen3VLProcessor", "patch_size": 16, "temporal_patch_size": 2, "merge_size": 2,
    "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
}  # fmt: skip


def write_config(shape: Shape, folder: Path) -> None:
    """Write all but the weights. Every token id is a word, so that each token reaches the client as a chunk."""
    folder.mkdir(parents=True, exist_ok=True)
    words = [f"w{token_id}" for token_id in range(shape.config["vocab_size"])]
    special_tokens = dict(_VISION_TOKENS.values()) if shape.vision_config else {}
    for token, place in special_tokens.items():
        words[place] = token
    tokenizer = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, unk_token="w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special_tokens))
    template = _CHAT_TEMPLATE if shape.vision_config else None
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)

    if not shape.vision_config:
        _write_json(folder / "config.json", shape.config | _quantization(shape))
        return
    _write_json(folder / "config.json", json.loads(_model_config(shape).to_json_string()) | _quantization(shape))
    _write_json(folder / "generation_config.json", {key: shape.config[key] for key in ("bos_token_id", "eos_token_id")})
    images, videos = (
        {"image_processor_type": "Qwen2VLImageProcessorFast"},
        {"video_processor_type": "Qwen3VLVideoProcessor"},
    )
    _write_json(folder / "preprocessor_config.json", _PREPROCESSOR | images)
    _write_json(folder / "video_preprocessor_config.json", _PREPROCESSOR | videos)


def write_weights(shape: Shape, folder: Path) -> None:
    """Write a file for each layer, several at once. It uses no GPU, so a server may be starting meanwhile."""
    shards, (quantize, _) = _shards(shape), _quantizer(shape)

    def write_shard(index: int) -> dict[str, str]:
        generator, tensors = torch.Generator().manual_seed(index), {}
        for name, size in shards[index].items():
            values = _draw(name, size, generator)
            parts = quantize(values) if _is_quantized(shape, name) else {"": values}
            tensors |= {name + suffix: part for suffix, part in parts.items()}
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(_THREADS, initializer=torch.set_num_threads, initargs=(1,)) as threads:
        weight_map = {
            name: file for files in threads.map(write_shard, range(len(shards))) for name, file in files.items()
        }
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def weights_bytes(shape: Shape) -> int:
    """Without the scales of quantised weights."""
    sizes, (_, bits) = (entry for shard in _shards(shape) for entry in shard.items()), _quantizer(shape)
    return sum(math.prod(size) * (bits if _is_quantized(shape, name) else 16) for name, size in sizes) // 8


def _draw(name: str, size: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    if name.endswith("bias"):
        return torch.zeros(size, dtype=torch.float32 if "e_score" in name else torch.bfloat16)
    if name.endswith("A_log"):
        return torch.full(size, -3.0)
    if len(size) == 1:
        return torch.ones(size, dtype=torch.bfloat16)
    # Small embeddings would drown in the layers' outputs, and all tokens would go to the same few experts.
    deviation = 1.0 if "embed_tokens" in name else 0.02
    weight = torch.empty(size, dtype=torch.bfloat16)
    for rows in weight.split(256):  # PyTorch draws float32 much faster, and a few rows of it stay in the CPU's cache.
        rows.copy_(torch.empty(rows.shape).normal_(0, deviation, generator=generator))
    return weight


def _quantizer(shape: Shape) -> tuple[Callable[[torch.Tensor], Tensors], int]:
    """Return what makes a projection's stored tensors, and the bits of one weight."""
    if not (config := shape.config.get("quantization_config")):
        return lambda weight: {"": weight}, 16
    by_layout = {
        "float-quantized": (_to_fp8, 8),
        "pack-quantized": (_to_int4, 4),
        "fp8": (_to_fp8_blocks, 8),
        "mxfp4": (_to_mxfp4, 4),
    }
    return by_layout[config.get("format") or config["quant_method"]]


def _to_fp8(weight: torch.Tensor) -> Tensors:
    scale = weight.abs().amax(dim=1, keepdim=True) / _FP8_MAX
    return {"": (weight / scale).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), "_scale": scale}


def _to_fp8_blocks(weight: torch.Tensor) -> Tensors:
    blocks = weight.float().view(len(weight) // 128, 128, -1, 128)
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / _FP8_MAX
    codes = blocks.div_(scale).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return {"": codes.view(weight.shape), "_scale_inv": scale[:, 0, :, 0]}


def _to_int4(weight: torch.Tensor) -> Tensors:
    groups = weight.unflatten(1, (-1, 128))
    scale = groups.abs().amax(dim=2, keepdim=True) / 7
    codes = (groups / scale).round_().add_(8).to(torch.uint8).flatten(1)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return {"_packed": packed, "_scale": scale[:, :, 0], "_shape": torch.tensor(weight.shape)}


def _to_mxfp4(weight: torch.Tensor) -> Tensors:
    """Random codes in place of a stack of experts, with scales that give them about its deviation."""
    experts, columns, rows = weight.shape
    codes = weight.view(torch.uint8).flatten()[::4].view(experts, rows, columns // 32, 16)  # Their lowest bits.
    return {"_blocks": codes.contiguous(), "_scales": torch.full(codes.shape[:3], 120, dtype=torch.uint8)}


def _is_quantized(shape: Shape, name: str) -> bool:
    if shape.config["model_type"] == "gpt_oss":
        return name.endswith("_proj")
    return ".layers." in name and name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"))


def _shards(shape: Shape) -> list[Sizes]:
    """Return the tensors of each file, as published checkpoints name them. Each layer has a file."""
    with torch.device("meta"):
        loader = AutoModelForImageTextToText if shape.vision_config else AutoModelForCausalLM
        tensors = loader.from_config(_model_config(shape)).state_dict()
    shards: dict[str, Sizes] = defaultdict(dict)
    for name, tensor in tensors.items():
        shard = shards[re.match(r".*\.layers\.\d+|model\.visual|.*", name)[0]]
        if (stack := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)) and shape.config["model_type"] != "gpt_oss":
            (count, rows, columns), parts = tensor.shape, stack[2].split("_")
            for expert, part in product(range(count), parts):
                shard[f"{stack[1]}.{expert}.{part}_proj.weight"] = rows // len(parts), columns
        else:
            shard[name] = tuple(tensor.shape)
    return list(shards.values())


def _model_config(shape: Shape) -> PreTrainedConfig:
    """All of config.json but how it is quantised."""
    text = deepcopy({key: value for key, value in shape.config.items() if key != "quantization_config"})
    if not shape.vision_config:
        return AutoConfig.for_model(**text)
    text.pop("rope_theta", None)
    token_ids = {key: text["vocab_size"] + place for key, (_, place) in _VISION_TOKENS.items()}
    return AutoConfig.for_model(
        text.pop("model_type"), architectures=text.pop("architectures"), dtype="bfloat16", tie_word_embeddings=False,
        text_config=text, vision_config=shape.vision_config | {"dtype": "bfloat16"}, **token_ids,
    )  # fmt: skip


def _quantization(shape: Shape) -> Config:
    """The part of config.json that says how it is quantised. In blocks of FP8, that names every other matrix."""
    if not (config := shape.config.get("quantization_config")):
        return {}
    if config["quant_method"] == "fp8":
        matrices = (name for shard in _shards(shape) for name, size in shard.items() if len(size) > 1)
        plain = [name.removesuffix(".weight") for name in matrices if not _is_quantized(shape, name)]
        config = config | {"modules_to_not_convert": plain}
    return {"quantization_config": config}


def _write_json(file: Path, content: Config) -> None:
    file.write_text(json.dumps(content, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs 6 to 37 GB")
    parser.add_argument("--shape", choices=SHAPES, default="dense")
    parser.add_argument("--tokenizer", help="a real one's name or folder, which grammars need")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.tokenizer:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(arguments.tokenizer)
        write_config(shape._replace(config=shape.config | {"eos_token_id": tokenizer.eos_token_id}), arguments.folder)
        tokenizer.save_pretrained(arguments.folder)
    else:
        write_config(shape, arguments.folder)
    write_weights(shape, arguments.folder)


if __name__ == "__main__":
    main()
