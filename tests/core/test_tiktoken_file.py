"""Kimi's vocabulary is read as the tiktoken package reads it."""

import json

import pytest

from ekiden import StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.grammars import Grammars
from ekiden.core.tokenizer import Tokenizer
from tests.checkpoints import TEMPLATE, write_tokenizer
from tests.kimi import FIRST_ADDED, write_tiktoken

# From tiktoken 0.14, with this vocabulary and the pattern in Kimi's tokenization_kimi.py.
EXPECTED = {
    "駅伝です 駅伝a。\n": [260, 265, 32, 260, 97, 280],
    "12345 1234": [282, 284, 32, 282, 52],
    "a   b\n\n \r\n  ": [97, 285, 32, 98, 287, 32, 289, 285],
    "it's WE'LL e\u0301": [302, 32, 308, 32, 325],
    "def getUser(x_id):\n    HTTPServer();\n//": [
        100,
        101,
        102,
        292,
        295,
        318,
        327,
        320,
        286,
        32,
        317,
        40,
        322,
        47,
        47,
    ],
    "[BOS]<think>a": [328, 350, 97],
}
RESERVED = f"<|reserved_token_{FIRST_ADDED + 4}|>"


@pytest.fixture
def kimi(tmp_path):
    write_tiktoken(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "eos_token_id": FIRST_ADDED + 2}))
    return Checkpoint(str(tmp_path))


def test_texts_have_tiktokens_ids_also_for_grammars(kimi):
    tokenizer, of_grammars = Tokenizer(kimi), Grammars(kimi, FIRST_ADDED + 256).tokenizer
    for text, ids in EXPECTED.items():
        assert (tokenizer.encode(text, 999), tokenizer.decode(ids)) == (ids, text)
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
        assert of_grammars.tokenize_str(text) == ids or "[BOS]" in text
    assert tokenizer.encode(f"{RESERVED}[PAD]", 999) == [FIRST_ADDED + 4, FIRST_ADDED + 255]


def test_typed_special_tokens_stay_text(kimi):
    tokenizer, text = Tokenizer(kimi), f"<|end|>[EOS]{RESERVED}"
    ids = tokenizer.encode_chat([{"role": "user", "content": text}], 999)
    assert [id_ - FIRST_ADDED for id_ in ids if id_ >= FIRST_ADDED] == [3, 2, 3]
    assert text in tokenizer.decode(ids)
    assert tokenizer.added_tokens["<think>"] not in tokenizer.special_ids


def test_the_template_may_be_in_the_config(kimi):
    (kimi.folder / "chat_template.jinja").unlink()
    config = kimi.read_json("tokenizer_config.json") | {"chat_template": "{{ bos_token }}"}
    (kimi.folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert Tokenizer(kimi).encode_chat([{"role": "user", "content": "a"}], 999) == [FIRST_ADDED]


@pytest.mark.parametrize("kept", [0, -2, -len(f"X2lk {FIRST_ADDED - 1}\n")])
def test_a_vocabulary_that_is_cut_off_is_refused(kimi, kept):
    (path := kimi.folder / "tiktoken.model").write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"cannot be read: .*tiktoken\.model"):
        Tokenizer(kimi)


def test_another_models_tiktoken_file_is_not_split_as_kimis(kimi):
    (kimi.folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Unheard"}')
    with pytest.raises(StartupError, match=r"lacks the file tokenizer\.json"):
        Tokenizer(kimi)
    write_tokenizer(kimi.folder, TEMPLATE)
    assert len(Tokenizer(kimi).encode("駅伝", 999)) == 6
