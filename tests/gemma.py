"""Tokenizers in the form of Gemma's, and chat templates with the habits of the published ones."""

import json

from transformers import GemmaTokenizer

_TURNS_4 = "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"
_TOOLS_4 = "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'
SPECIALS = {"gemma3": ("<start_of_turn>", "<end_of_turn>"), "gemma4": (*_TURNS_4, *_TOOLS_4)}
TEMPLATES = {
    # Roles must alternate, a system message opens the first turn, and there are no tools.
    "gemma3": (
        "{{ bos_token }}{% set rules = messages[:1] if messages[0].role == 'system' else [] %}"
        "{% for m in messages[rules | length:] %}"
        "{{ raise_exception('alternate') if (m.role == 'user') != loop.cycle(true, false) }}"
        "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
        "{{ rules[0].content ~ '\n\n' if rules and loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{{ '<start_of_turn>model\n' if add_generation_prompt }}"
    ),
    # Results are within the model's turn, and before the text that stood beside their calls.
    "gemma4": (
        "{% set q = '<|\"|>' %}{{ bos_token }}{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}"
        "{% for m in messages %}{% set is_model = m.role in ('assistant', 'tool') %}"
        "{% if not (is_model and loop.previtem and loop.previtem.role in ('assistant', 'tool')) %}"
        "{{ '<turn|>\n' if not loop.first }}<|turn>{{ 'model' if is_model else m.role }}\n{% endif %}"
        "{{ '<|channel>thought\n' ~ m.reasoning_content ~ '\n<channel|>' if m.reasoning_content }}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
        "{% for k, v in c.function.arguments | dictsort %}{{ k }}:{{ q ~ v ~ q }}{{ ',' if not loop.last }}{% endfor %}"
        "}<tool_call|>{% endfor %}{% if m.role == 'tool' %}<|tool_response>{{ m.content }}<tool_response|>"
        "{% else %}{{ m.content.split('<|channel>')[0] | trim }}{% endif %}{% endfor %}"
        "{% if messages[-1].role == 'tool' %}{{ '<|channel>thought\n' if enable_thinking }}{% else %}<turn|>\n"
        "{{ '<|turn>model\n' ~ ('' if enable_thinking else '<|channel>thought\n<channel|>') if add_generation_prompt }}"
        "{% endif %}"
    ),
}


def write_gemma_tokenizer(folder, family, words=()):
    """A tokenizer and a config, without weights. As in a base model's, they do not say what ends a turn."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *SPECIALS[family], "\u2581", "\n", "a", "b", "\u2581a"]
    vocab = {piece: id_ for id_, piece in enumerate([*pieces, *(f"<0x{byte:02X}>" for byte in range(256))])}
    tokenizer = GemmaTokenizer(vocab, [("\u2581", "a")], chat_template=TEMPLATES[family])
    tokenizer.add_tokens(list(SPECIALS[family]), special_tokens=True)
    tokenizer.add_tokens(list(words))
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": f"{family}_text", "eos_token_id": 1}))
    return folder
