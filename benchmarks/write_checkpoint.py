"""Write a checkpoint of Qwen3-8B's shape with random weights, for a GPU host that cannot download the real one."""

import argparse

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

QWEN3_8B = {
    "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960,
    "rope_theta": 1e6, "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="needs 17 GB")
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**QWEN3_8B), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    # Every id has text, so that every token reaches the client as a chunk.
    tokenizer = Tokenizer(models.WordLevel({f"t{id_}": id_ for id_ in range(model.config.vocab_size)}, unk_token="t2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    main()
