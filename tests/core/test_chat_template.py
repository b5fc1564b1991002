"""Templates that do not come from the checkpoint: a user's, and the one that is built in for DeepSeek-V3.2."""

import pytest

from ekiden import StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.template_file import read_chat_template
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, Turn
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.formats import FORMATS
from ekiden.router.inputs.preparer import Preparer
from tests.checkpoints import EOS
from tests.tool_calls import checkpoint_with

SOURCE = "{% for message in messages %}\n{{ message.content }} é\n{% endfor %}"
BOS, END = (f"<|{name}\u2581of\u2581sentence|>" for name in ("begin", "end"))


def test_a_file_replaces_the_template_for_forks_and_in_the_fingerprint(tiny, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(SOURCE, "utf-8-sig", newline="\r\n")
    checkpoint = Checkpoint(str(tiny), chat_template=read_chat_template(path))
    own, given, forked = (
        Preparer(one, ("m",), None) for one in (Checkpoint(str(tiny)), checkpoint, checkpoint.on_disk())
    )
    assert given.tokenizer.template.render([{"role": "user", "content": "a"}]) == "a é\n"
    assert own.digest() != given.digest() == forked.digest()


def test_the_token_with_which_a_given_template_ends_a_turn_ends_the_answer(tmp_path):
    checkpoint_with(tmp_path, None)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1}')
    source = SOURCE.replace("é", "{{ eos_token }}")
    ends = [Tokenizer(Checkpoint(str(tmp_path), chat_template=given)).eos_token_ids for given in (None, source)]
    assert ends == [(1,), (1, EOS)]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read: No such file"),
        (b"", "no chat template"),
        (b"\n{% for message in messages %}", "not valid Jinja, at line 2"),
        (b"{{ messages | shout }}", "No filter named 'shout'"),
        (b'{\n  "chat_template": "{{ messages }}"}', "is JSON"),
        (SOURCE.encode("utf-16"), "not UTF-8"),
        (SOURCE.encode() * 2000, "at most"),
    ],
    ids=range(7),
)
def test_a_bad_template_is_refused_at_start(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=f"--chat-template .*chat.jinja .*{problem}"):
        read_chat_template(str(tmp_path / "chat.jinja"))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Renders a conversation for a DeepSeek-V3.2 that has no template. Its full-width bars come back as plain ones."""
    checkpoint_with(folder := tmp_path_factory.mktemp("deepseek"), None)
    (folder / "config.json").write_text('{"model_type": "deepseek_v32"}')
    dialect = Dialect(tokenizer := Tokenizer(Checkpoint(str(folder))))
    assert (dialect.format, dialect.reasons) == (FORMATS["DeepSeek-V3.2"], True)

    def render(*turns, **fields):
        ids = dialect.encode(Conversation(turns, **fields), 4096, on_fallback=pytest.fail)
        return tokenizer.decode(ids).replace("\uff5c", "|")

    return render


@pytest.mark.parametrize("variables", [{}, {"thinking": True}, {"enable_thinking": True}])
def test_deepseek_v32_thinks_when_asked_and_forgets_earlier_reasoning(deepseek, variables):
    turns = Turn("system", ["S"]), Turn("user", ["Q"]), Turn("assistant", ["A"], "R"), Turn("user", ["Q2"])
    opener = "<think>" if variables else "</think>"
    expected = f"{BOS}S<|User|>Q<|Assistant|></think>A{END}<|User|>Q2<|Assistant|>{opener}"
    assert deepseek(*turns, template_variables=variables) == expected
    assert deepseek(*turns[:3], ending="last turn") == f"{BOS}S<|User|>Q<|Assistant|></think>A"


def test_deepseek_v32_has_tools_calls_and_results_in_dsml(deepseek):
    calls = [ToolCall("1", "look", {"at": "é", "n": [1]}), ToolCall("2", "look", {})]
    turns = Turn("user", ["Q"]), Turn("assistant", [], "R", calls), Turn("tool", ["x"]), Turn("tool", ["y"])
    tools, rest = deepseek(*turns, tools=[Tool(name="look")], template_variables={"thinking": True}).split("<|User|>")
    assert tools.startswith(f"{BOS}\n\n## Tools\n")
    assert '<functions>\n{"name": "look", "description": ' in tools
    assert rest == (
        'Q<|Assistant|><think>R</think>\n\n<|DSML|function_calls>\n<|DSML|invoke name="look">\n'
        '<|DSML|parameter name="at" string="true">é</|DSML|parameter>\n'
        '<|DSML|parameter name="n" string="false">[1]</|DSML|parameter>\n</|DSML|invoke>\n'
        f'<|DSML|invoke name="look">\n\n</|DSML|invoke>\n</|DSML|function_calls>{END}'
        "\n\n<function_results>\n<result>x</result>\n<result>y</result>\n</function_results>\n\n<think>"
    )
