import shutil

import pytest

from tests.checkpoints import write_tokenizer
from tests.servers import served

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture(scope="session")
def thinker(tiny, tmp_path_factory):
    """A cluster whose model reasons until it draws token 258."""
    folder = tmp_path_factory.mktemp("thinker")
    write_tokenizer(shutil.copytree(tiny, folder / "model"), TEMPLATE, added=["</think>"])
    flags = "--max-step-tokens", 300, "--memory", "700MiB", "--served-model-name", "org/thinker"
    with served(folder / "model", folder, *flags) as cluster:
        yield cluster
        cluster.assert_idle()
        cluster.assert_no_fallback()
        assert "Traceback" not in cluster.log.read_text()
