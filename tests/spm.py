"""A small SentencePiece tokenizer with byte fallback, saved as Llama 2's and Mixtral's were."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}b"
_PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "▁a", "▁b", "▁c", "▁▁", "ab"]
# Bytes from 0xF7 up are in no text, and leave room for the pieces in the small checkpoints' vocabulary.
VOCAB = {piece: id_ for id_, piece in enumerate([*_PIECES, *(f"<0x{byte:02X}>" for byte in range(0xF7))])}


def write_sentencepiece(folder, template=TEMPLATE, rstrip=False, **settings):
    merges = [("▁", "a"), ("▁", "b"), ("▁", "c"), ("▁", "▁"), ("a", "b")]
    backend = Tokenizer(models.BPE(VOCAB, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([AddedToken(piece, normalized=False, rstrip=rstrip) for piece in _PIECES[:3]])
    backend.save(str(folder / "tokenizer.json"))
    specials = dict(zip(("unk_token", "bos_token", "eos_token"), _PIECES, strict=False))
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": template, **specials, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
