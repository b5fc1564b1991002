"""A checkpoint that recites. Its chat template ends with a cue, and its weights lead from each token to the next."""

import json
from itertools import pairwise

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import EOS, write_tokenizer

_FIRST_ID, _PIECE = EOS + 1, 16
_TURNS = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|end|>{% endfor %}"
)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_scripted(folder, scripts, context=2048):
    """`scripts` maps Jinja conditions to answers. The first that holds chooses one, or else it is empty."""
    tokens, chains = [], []
    for index, script in enumerate(scripts.values()):
        pieces = [f"<cue {index}>", *_cut(script, set(tokens))]
        chains.append([*range(_FIRST_ID + len(tokens), _FIRST_ID + len(tokens) + len(pieces)), EOS])
        tokens += pieces
    cues = "".join(f"{{% elif {condition} %}}<cue {index}>" for index, condition in enumerate(scripts))
    template = _TURNS + "{% if add_generation_prompt %}<|start|>assistant\n{% if false %}" + cues + "{% endif %}" * 2
    write_tokenizer(folder, template, added=tokens)
    steps = {pair: 9 for chain in chains for pair in pairwise(chain)}
    return write_reciter(folder, steps, _FIRST_ID + len(tokens), EOS, context)


def write_reciter(folder, steps, vocab_size, eos, context=2048):
    """`steps` has a weight for each token and one that may follow it. Any other token ends the answer."""
    # The layer adds nothing, and its window makes a long prompt cheap.
    config = AutoConfig.for_model(
        "mistral", vocab_size=vocab_size, hidden_size=128, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=1, num_key_value_heads=1, head_dim=16, sliding_window=16, max_position_embeddings=context,
        bos_token_id=None, eos_token_id=eos,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    channels = {token: channel for channel, token in enumerate(dict.fromkeys(token for token, _ in steps), 1)}
    embedding[range(vocab_size), [channels.get(token, 0) for token in range(vocab_size)]], head[eos, 0] = 1, 9
    for (token, following), weight in steps.items():
        head[following, channels[token]] = weight
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def _cut(script, taken):
    """Cuts it into pieces that come nowhere else, as a token can lead to only one other."""
    pieces, piece = [], ""
    for character in script:
        piece += character
        if len(piece) >= _PIECE and piece not in taken and piece not in pieces:
            pieces, piece = [*pieces, piece], ""
    return [*pieces[:-1], "".join(pieces[-1:]) + piece]
