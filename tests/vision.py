"""Small random vision checkpoints, pictures to show them, and transformers as the judge of what they answer."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Gemma3Processor,
    Gemma4Processor,
)
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from ekiden.core.images import MODELS_DETAIL
from tests.checkpoints import (
    DELTA_NET,
    EOS,
    GATED_EXPERTS,
    GEMMA3,
    GEMMA4_MOE,
    GEMMA4_SHARING,
    randomize,
    write_tokenizer,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif m.role != 'system' %}IMAGE{% endif %}"
    "{% endfor %}<|end|>\n{% endfor %}<|start|>assistant\n\n"
)
_QWEN_SPECIALS = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"
_TILE_SPECIALS = (
    "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
)  # fmt: skip
_GEMMA_SPECIALS = {
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {
        "image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
}  # fmt: skip
_QWEN_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "video_token_id": 261}
_TEXT = {
    "vocab_size": 304, "hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 4096, "bos_token_id": None, "eos_token_id": EOS,
    "pad_token_id": None,
}  # fmt: skip
_TOWER = {"hidden_size": 144, "intermediate_size": 204, "num_heads": 2, "depth": 3, "out_hidden_size": 128}
_SIGLIP = {
    "hidden_size": 128, "intermediate_size": 200, "num_attention_heads": 2, "num_hidden_layers": 2, "image_size": 132,
    "patch_size": 14,
}  # fmt: skip
_GEMMA4_TOWER = {
    "hidden_size": 48, "intermediate_size": 76, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24,
    "num_hidden_layers": 2, "patch_size": 6,
}  # fmt: skip
_GEMMA_WIDTHS = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 3}
_GEMMA4_PIXELS = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 6}
_SMALL_POOLS = {"patch_size": 9, "pooling_kernel_size": 2}
_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


def _qwen_sizes(patch, most_tokens):
    size = {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": most_tokens * (2 * patch) ** 2}
    return {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch, "size": size}


_QWEN3_PIXELS = _qwen_sizes(16, 400) | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# Each has its config, and its image processor's.
SMALL_VISION_MODELS = {
    "qwen2.5-vl": (
        {
            "model_type": "qwen2_5_vl", "text_config": _TEXT | _mrope(4, 6, 6), **_QWEN_IDS,
            "vision_config": _TOWER | {"hidden_size": 160, "fullatt_block_indexes": [1]},
        },
        _qwen_sizes(14, 400),
    ),
    "qwen3-vl": (
        {
            "model_type": "qwen3_vl", "text_config": _TEXT | _mrope(6, 5, 5) | {"head_dim": 32}, **_QWEN_IDS,
            "vision_config": _TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 144},
        },
        _QWEN3_PIXELS,
    ),
    "qwen3.5-vl": (
        {
            "model_type": "qwen3_5_moe", "text_config": _TEXT | _mrope(3, 3, 2) | DELTA_NET | GATED_EXPERTS,
            "vision_config": _TOWER | {"depth": 1, "num_position_embeddings": 144}, **_QWEN_IDS,
        },
        _QWEN3_PIXELS,
    ),
    "qwen3.5-dense-vl": (
        {
            "model_type": "qwen3_5", "text_config": _TEXT | _mrope(3, 3, 2) | DELTA_NET,
            "vision_config": _TOWER | {"depth": 1, "num_position_embeddings": 144}, **_QWEN_IDS,
        },
        _QWEN3_PIXELS,
    ),
    "qwen3-vl-moe": (
        {
            "model_type": "qwen3_vl_moe", **_QWEN_IDS,
            "text_config": _TEXT | _mrope(6, 5, 5) | GATED_EXPERTS | {"head_dim": 32, "num_hidden_layers": 2},
            "vision_config": _TOWER | {"depth": 2, "deepstack_visual_indexes": [0], "num_position_embeddings": 144},
        },
        _QWEN3_PIXELS,
    ),
    "idefics3": (
        {
            "model_type": "idefics3", "text_config": _TEXT | {"model_type": "llama"}, "scale_factor": 3,
            "vision_config": _SIGLIP,
        },
        {
            "image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor",
            "size": {"longest_edge": 4 * 132}, "max_image_size": {"longest_edge": 132},
        },
    ),
    # Their images are longer than their windows.
    "gemma3-vl": (
        {
            "model_type": "gemma3", "text_config": _TEXT | GEMMA3 | {"num_hidden_layers": 2}, "boi_token_index": 259,
            "mm_tokens_per_image": 36, "vision_config": _SIGLIP | {"image_size": 168, "vision_use_head": False},
        },
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 168, "width": 168}},
    ),
    "gemma4-vl": (
        {
            "model_type": "gemma4", "text_config": _TEXT | GEMMA4_MOE | {"num_hidden_layers": 2, "pad_token_id": 0},
            "vision_config": _GEMMA4_TOWER | {"standardize": True, "position_embedding_size": 3 * 70},
        },
        _GEMMA4_PIXELS | {"max_soft_tokens": 70},
    ),
    # As E2B and E4B are. An image's tokens are causal, so a step may end among them.
    "gemma4-clipped-vl": (
        {
            "model_type": "gemma4", "audio_config": _AUDIO,
            "text_config": _TEXT | GEMMA4_SHARING | {"vocab_size_per_layer_input": 304, "pad_token_id": 0},
            "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True, "num_hidden_layers": 1} | _SMALL_POOLS,
        },
        _GEMMA4_PIXELS | {"max_soft_tokens": 140} | _SMALL_POOLS,
    ),
}  # fmt: skip
VISION_MODELS = SMALL_VISION_MODELS | {
    "qwen3-vl-8b-tower": (
        {
            "model_type": "qwen3_vl", **_QWEN_IDS, "vision_config": {"out_hidden_size": 4096},
            "text_config": _TEXT | _mrope(24, 20, 20) | {"hidden_size": 4096, "head_dim": 128},
        },
        _qwen_sizes(16, 2500),
    ),
    "qwen3-vl-30b-layers": (
        {
            "model_type": "qwen3_vl_moe", **_QWEN_IDS,
            "vision_config": {"depth": 3, "deepstack_visual_indexes": [0, 1], "out_hidden_size": 2048},
            "text_config": _TEXT | _mrope(24, 20, 20) | {
                "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
                "num_hidden_layers": 2, "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            },
        },
        _qwen_sizes(16, 2500),
    ),
    "gemma3-tower": (
        {
            "model_type": "gemma3", "text_config": _TEXT | GEMMA3 | {"num_hidden_layers": 2, "hidden_size": 2560},
            "boi_token_index": 259, "mm_tokens_per_image": 256,
            "vision_config": _GEMMA_WIDTHS | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}},
    ),
    "gemma4-tower": (
        {
            "model_type": "gemma4",
            "text_config": _TEXT | GEMMA4_MOE | {"num_hidden_layers": 2, "hidden_size": 2816, "pad_token_id": 0},
            "vision_config": _GEMMA_WIDTHS | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True},
        },
        _GEMMA4_PIXELS | {"patch_size": 16, "max_soft_tokens": 280},
    ),
}  # fmt: skip


def write_vision_checkpoint(name, folder):
    fields, resizing = json.loads(json.dumps(VISION_MODELS[name]))
    config = AutoConfig.for_model(**fields, image_token_id=258, tie_word_embeddings=False)
    torch.manual_seed(0)
    with torch.device("cpu" if name in SMALL_VISION_MODELS else "cuda"), torch.no_grad():
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        randomize(model, config.text_config.vocab_size)
        _randomize_buffers(model)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(resizing))
    if name == "idefics3":
        write_tokenizer(folder, _TEMPLATE.replace("IMAGE", "<image>"), _TILE_SPECIALS)
        (folder / "processor_config.json").write_text('{"image_seq_len": 9, "processor_class": "Idefics3Processor"}')
    elif specials := _GEMMA_SPECIALS.get(config.model_type):
        placeholder = specials["boi_token" if config.model_type == "gemma3" else "image_token"]
        newlines = ["\n" * count for count in range(2, 6)]
        write_tokenizer(folder, _TEMPLATE.replace("IMAGE", placeholder), specials.values(), newlines)
    else:
        placeholder = "<|vision_start|>{{ '<|video_pad|>' if part.type == 'video' else '<|image_pad|>' }}<|vision_end|>"
        write_tokenizer(folder, _TEMPLATE.replace("IMAGE", placeholder), _QWEN_SPECIALS)


def _randomize_buffers(model):
    """Gemma 4's. Every bound cuts some values off, but for the keys' least input, which stays infinite."""
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max")) and not name.endswith("k_proj.input_min"):
            buffer.uniform_(0.7, 1.5).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.normal_(0, 10)


def picture(width, height, seed=None):
    """Blobs of colour. Without a seed, one that no cache has seen."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 9 + 2, width // 9 + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def prepare(tower, image, detail=MODELS_DETAIL):
    return tower.prepare(image, tower.resizer.fit(*image.size, detail))


def file_of(image, format_="PNG", **options):
    image.save(file := io.BytesIO(), format_, **options)
    return file.getvalue()


def png_that_claims(width, height):
    """Its header gives this size, and it has the data of one pixel."""
    file = file_of(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def data_url(image):
    file = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def said(*parts, role="user"):
    """An OpenAI message, from texts, pictures, files and ready parts."""

    def convert(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else link(data_url(part))

    return {"role": role, "content": list(map(convert, parts))}


class _Gemma4WithoutVideo(Gemma4Processor):
    """Its video processor needs torchvision."""

    def check_argument_for_proper_class(self, argument_name, argument):
        return type(argument)


def gemma_processor(model, config, **resizing):
    specials = _GEMMA_SPECIALS[config.model_type]
    tokenizer = AutoTokenizer.from_pretrained(model, extra_special_tokens=specials, pad_token="<|end|>")
    if config.model_type == "gemma4":
        return _Gemma4WithoutVideo(None, Gemma4ImageProcessorPil.from_pretrained(model, **resizing), tokenizer, None)
    return Gemma3Processor(Gemma3ImageProcessorPil.from_pretrained(model), tokenizer, None, config.mm_tokens_per_image)


class Reference:
    """transformers' own processor and model, on messages from `said`."""

    def __init__(self, model, dtype=torch.float32, device="cpu", **resizing):
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device).eval()
        self._is_qwen = self.model.config.model_type.startswith("qwen")
        self._text = AutoTokenizer.from_pretrained(model)
        if self._is_qwen:  # Its whole processor needs torchvision, for video.
            self._processor = Qwen2VLImageProcessorPil.from_pretrained(model)
        elif self.model.config.model_type in _GEMMA_SPECIALS:
            self._processor = gemma_processor(model, self.model.config, **resizing)
        else:
            self._processor = AutoProcessor.from_pretrained(model, backend="pil", **resizing)

    def inputs(self, messages):
        urls = [part["image_url"]["url"] for one in messages for part in one["content"] if "image_url" in part]
        pictures = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        shown = [
            one | {"content": [{"type": "image"} if "image_url" in part else part for part in one["content"]]}
            for one in messages
        ]
        text = self._text.apply_chat_template(shown, tokenize=False, add_generation_prompt=True)
        if not self._is_qwen:
            return dict(self._processor(text=text, images=[pictures] if pictures else None, return_tensors="pt"))
        pixels = dict(self._processor(pictures, return_tensors="pt")) if pictures else {}
        first, *rest = text.split("<|image_pad|>")
        grids = pixels.get("image_grid_thw", ())
        text = first + "".join(
            "<|image_pad|>" * (grid.prod() // 4) + after for grid, after in zip(grids, rest, strict=True)
        )
        return pixels | {"input_ids": self._text(text, return_tensors="pt").input_ids}

    @torch.no_grad()
    def logprobs(self, messages, generated):
        """The prompt's length, and [generated tokens, vocabulary]."""
        inputs = self.inputs(messages)
        prompt = inputs["input_ids"]
        inputs["input_ids"] = torch.cat([prompt, torch.tensor([generated[:-1]], dtype=torch.long)], dim=1)
        inputs.pop("attention_mask", None)
        if self._is_qwen:
            config = self.model.config
            inputs["mm_token_type_ids"] = (prompt == config.image_token_id) + 2 * (prompt == config.video_token_id)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(generated) - 1)).int()
        self.model.model.rope_deltas = None
        logits = self.model(**{name: value.to(self.model.device) for name, value in inputs.items()}).logits
        return prompt.shape[1], logits[0, -len(generated) :].float().log_softmax(dim=-1).cpu()

    def assert_agrees(self, messages, answer):
        (choice,) = answer["choices"]
        length, expected = self.logprobs(messages, choice["token_ids"])
        assert (answer["usage"]["prompt_tokens"], choice["token_ids"]) == (length, expected.argmax(dim=-1).tolist())
        logprobs = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
        torch.testing.assert_close(logprobs, expected.max(dim=-1).values, atol=1e-3, rtol=0)
