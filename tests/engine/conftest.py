from contextlib import ExitStack

import pytest

from ekiden import LLM


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def model(checkpoint, device):
    """On a GPU, real widths: small ones would hide a difference in the order of summation."""
    return checkpoint("qwen3" if device == "cpu" else "qwen3-8b-layers")


@pytest.fixture(scope="module")
def settings(device):
    return {"device": device, "memory": "700MiB" if device == "cpu" else "8GiB"}


@pytest.fixture
def make_llm(model, settings):
    with ExitStack() as stack:
        yield lambda model=model, **changes: stack.enter_context(LLM(model, **settings | changes))
