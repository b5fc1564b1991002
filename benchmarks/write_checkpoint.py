"""Write a checkpoint of Qwen3-8B's shape with random weights, for a GPU host that cannot download the real one."""

import argparse
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TEXT = {
    "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960,
    "rope_theta": 1e6, "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
TOWER = {
    "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
    "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24], "out_hidden_size": 4096,
}  # fmt: skip
RESIZING = {
    "image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
}  # fmt: skip
IMAGE_TOKEN, IMAGE_TOKEN_ID = "<|image_pad|>", 151_655
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "t3 {{ part.text if part.type == 'text' else '<|image_pad|>' }} {% endfor %}t4 {% endfor %}"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs 18 GB")
    parser.add_argument("--vision", action="store_true", help="Qwen3-VL-8B's shape instead")
    parser.add_argument("--tokenizer", help="a real one's name or folder, which grammars need")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        if arguments.vision:
            config = AutoConfig.for_model(
                "qwen3_vl", text_config=TEXT, vision_config=TOWER, image_token_id=IMAGE_TOKEN_ID
            )
            model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        else:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **TEXT), dtype=torch.bfloat16)
    if real := arguments.tokenizer and PreTrainedTokenizerFast.from_pretrained(arguments.tokenizer):
        model.config.get_text_config().eos_token_id = model.generation_config.eos_token_id = real.eos_token_id
        real.save_pretrained(arguments.folder)
    model.save_pretrained(arguments.folder, max_shard_size="4GB")
    if real:
        return

    # Every id has text, so that every token reaches the client as a chunk.
    words = [f"t{id_}" for id_ in range(TEXT["vocab_size"])]
    if arguments.vision:
        words[IMAGE_TOKEN_ID] = IMAGE_TOKEN
        (arguments.folder / "preprocessor_config.json").write_text(json.dumps(RESIZING))
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([IMAGE_TOKEN] * arguments.vision)
    template = TEMPLATE if arguments.vision else None
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
