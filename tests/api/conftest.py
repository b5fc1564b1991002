import shutil

import pytest

from tests.checkpoints import write_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture(scope="session")
def thinking_model(tiny, tmp_path_factory):
    """It reasons until it draws token 258."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("thinker") / "model")
    write_tokenizer(folder, TEMPLATE, added=["</think>"])
    return folder


@pytest.fixture(scope="module")
def thinker(shared_cluster, thinking_model):
    flags = "--max-step-tokens", 300, "--memory", "700MiB", "--served-model-name", "org/thinker"
    return shared_cluster(thinking_model, *flags)
