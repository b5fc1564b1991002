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


def write_tiktoken(folder, template=TEMPLATE):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {FIRST_ADDED + at: {"content": text, "special": "think" not in text} for at, text in ADDED.items()}
    config = {
        "tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer"]},
        "added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]",
    }  # fmt: skip
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the checkpoint was run')")
    (folder / "chat_template.jinja").write_text(template)
