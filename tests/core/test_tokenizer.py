"""transformers' AutoTokenizer on the same folder is the reference for tokens and text."""

import json
import random

import pytest
from transformers import AutoTokenizer

from ekiden import SamplingParams
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.detokenizer import Detokenizer, TextDecoder
from ekiden.core.tokenizer import Tokenizer
from ekiden.models.families import FAMILIES
from ekiden.models.registry import VISION_ARCHITECTURES
from tests.checkpoints import EOS, TEMPLATE, write_tokenizer
from tests.spm import VOCAB, write_sentencepiece

SETTINGS = [
    {},
    {"legacy": True},
    {"add_prefix_space": False},
    {"add_bos_token": False, "add_eos_token": True},
    {"tokenizer_class": "PreTrainedTokenizerFast"},
    {"rstrip": True},
    {"added_tokens_decoder": {str(len(VOCAB)): {"content": "<x>", "special": False}}},
]


def load(folder, model_type="llama", **config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    return Tokenizer(Checkpoint(str(folder)))


def random_texts(*more):
    rng, pieces = random.Random(0), ["a", "b", "c", " ", " ", "\n", "é", "e\u0301", "駅", "<x>", *more]
    return ["".join(rng.choices(pieces, k=rng.randint(1, 8))) for _ in range(100)]


def streamed(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer, SamplingParams(), starts_text=True)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("model_type", [*FAMILIES, *VISION_ARCHITECTURES])
def test_each_architecture_gets_the_tokenizer_that_transformers_builds(tmp_path, model_type):
    for write in write_sentencepiece, lambda folder: write_tokenizer(folder, TEMPLATE):
        for declared in None, "LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer", "TokenizersBackend", "Unheard":
            write(tmp_path)
            file = tmp_path / "tokenizer_config.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": declared}))
            ours = load(tmp_path, model_type)
            assert ours.to_json() == AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str(), declared


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_sentencepiece_prompts_and_chats_have_transformers_tokens(tmp_path, settings):
    write_sentencepiece(tmp_path, **settings)
    ours, theirs = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in random_texts("</s>"):
        assert ours.encode(text, 999) == theirs.encode(text)
        assert len(offsets := ours.token_offsets(text, True)) == len(theirs.encode(text))
        assert offsets == sorted(offsets)
    for text in random_texts():
        messages = [{"role": "user", "content": text}] * 2
        assert ours.encode_chat(messages, 999) == theirs.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_typed_special_token_changes_no_token_around_it(tmp_path, settings):
    write_sentencepiece(tmp_path, "{% for m in messages %}<s>{{ m.content }}</s> a{% endfor %}", **settings)
    ours, theirs = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in random_texts("</s>"):
        # With a letter changed it is ordinary text, and that letter is one byte token.
        expected = theirs.apply_chat_template([{"role": "user", "content": text.replace("s", "t")}] * 2)["input_ids"]
        expected = [VOCAB["<0x73>"] if token == VOCAB["<0x74>"] else token for token in expected]
        assert ours.encode_chat([{"role": "user", "content": text}] * 2, 999) == expected


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_sentencepiece_answers_stream_to_transformers_text(tmp_path, settings):
    write_sentencepiece(tmp_path, **settings)
    ours, theirs = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in random_texts("</s>"):
        tokens = [len(VOCAB) + 9, *theirs.encode(text)]  # The first is only padding of the model's vocabulary.
        assert streamed(ours, tokens) == theirs.decode(tokens, skip_special_tokens=True)


def test_an_unfinished_character_spoils_no_other(tmp_path):
    write_sentencepiece(tmp_path)
    tokens = [VOCAB[f"<0x{byte:02X}>"] for byte in "é\n駅".encode()[:-1]]
    assert streamed(load(tmp_path), tokens) == "é\n\ufffd\ufffd"


@pytest.mark.parametrize(
    ("data", "offsets"), [("éb".encode(), [0, 0, 1]), (b"\xc3b\xa9c", [0, 1, 2, 3]), (b"\xe9\xa7b", [0, 0, 1])]
)
def test_a_tokens_offset_is_that_of_the_character_in_which_it_starts(tmp_path, data, offsets):
    write_tokenizer(tmp_path, TEMPLATE)
    tokenizer = load(tmp_path)
    by_bytes, decoder, found = {tokenizer.token_bytes(id_): id_ for id_ in range(256)}, TextDecoder(tokenizer, True), []
    for byte in data:
        decoder.add(by_bytes[bytes([byte])])
        found.append(decoder.offset)
    assert found == offsets


@pytest.mark.parametrize(
    ("template", "listed", "completion", "chat"),
    [(TEMPLATE, 5, (5,), (5, EOS)), ("{{ messages }}", 5, (5,), (5,)), ("{{ messages }}", None, (EOS,), (EOS,))],
)
def test_the_tokenizers_end_token_counts_where_it_ends_turns_or_is_the_only_one(
    tmp_path, template, listed, completion, chat
):
    write_tokenizer(tmp_path, template)
    tokenizer = load(tmp_path, eos_token_id=listed)
    assert (tokenizer.completion_eos_token_ids, tokenizer.eos_token_ids) == (completion, chat)
