"""A tokenizer in the form in which Kimi's are published: a tiktoken vocabulary and a config."""

import base64
import json

from tests.checkpoints import TEMPLATE

# Many of these reach across the places where Kimi splits a text, or where other models do.
WORDS = [
    "駅伝", "です", "駅伝です", " 駅", "伝a", "。\n", "123", "1234", "45", "  ", "   ", "\n\n", "\n ", "\r\n",
    " get", "User", " getUser", "it's", "'LL", "WE'LL", "HTTP", "HTTPServer", "(x", "):\n", ");\n", "\n/", "e\u0301",
    "_id",
]  # fmt: skip
_PREFIXES = (word.encode()[:end] for word in WORDS for end in range(2, len(word.encode()) + 1))
TOKENS = [*(bytes([byte]) for byte in range(256)), *dict.fromkeys(_PREFIXES)]
FIRST_ADDED = len(TOKENS)
ADDED = {0: "[BOS]", 1: "[EOS]", 2: "<|end|>", 3: "<|start|>", 22: "<think>", 23: "</think>", 255: "[PAD]"}
K3_ADDED = {0: "[BOS]", 1: "[EOS]", 2: "<|end_of_msg|>", 3: "<|open|>", 4: "<|close|>", 5: "<|sep|>", 255: "[PAD]"}
_NOT_SPECIAL = "<think>", "</think>", "<|open|>", "<|close|>", "<|sep|>"


def write_tiktoken(folder, template=TEMPLATE, names=ADDED):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {FIRST_ADDED + at: {"content": text, "special": text not in _NOT_SPECIAL} for at, text in names.items()}
    config = {
        "tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer"]},
        "added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]",
    }  # fmt: skip
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the checkpoint was run')")
    if template:
        (folder / "chat_template.jinja").write_text(template)


def write_k3_tokenizer(folder):
    """A tokenizer and a config, without weights. K3 has no chat template."""
    write_tiktoken(folder, None, K3_ADDED)
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "eos_token_id": FIRST_ADDED + 1}))
    return folder
