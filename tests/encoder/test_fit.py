"""A picture's tokens follow from its size, as transformers' processors have them."""

import random

import pytest
import torch
from PIL import Image

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.images import LOW_DETAIL, MODELS_DETAIL, Detail
from ekiden.core.settings import EngineSettings
from ekiden.encoder_service.plan import plan_encoder
from ekiden.models.registry import build_tower
from ekiden.models.weights import Weights
from tests.vision import SMOLVLM, prepare


def tower_of(folder, max_tokens=None):
    return build_tower(Checkpoint(str(folder)), Weights(torch.float32), max_tokens)


def sizes(count):
    draw = random.Random(0)
    return [(1, 1), (3000, 1), (2, 900), *((draw.randint(20, 700), draw.randint(20, 700)) for _ in range(count))]


@pytest.mark.parametrize("max_tokens", [None, 9, 50])
def test_tiles_are_as_many_as_foreseen(checkpoint, max_tokens):
    tower = tower_of(checkpoint("idefics3"), max_tokens)
    for index, size in enumerate(sizes(30)):
        detail = [MODELS_DETAIL, Detail(max_pixels=1), Detail(longest_edge=300), LOW_DETAIL][index % 4]
        assert prepare(tower, Image.new("RGB", size), detail).tokens <= tower.resizer.max_tokens
    assert tower.resizer.fit(900, 900, Detail(max_pixels=1)).tiles == 1


@pytest.mark.parametrize("bounds", [(4096, 10**5), (3 * 10**5, 4 * 10**5)])
def test_a_requests_pixel_bounds_mean_what_they_do_to_qwens_processor(checkpoint, bounds):
    resizer = tower_of(checkpoint("qwen3-vl")).resizer
    for size in sizes(20)[3:]:
        edges = dict(zip(("shortest_edge", "longest_edge"), bounds, strict=True))
        ((_, rows, columns),) = resizer.processor([Image.new("RGB", size)], size=edges)["image_grid_thw"]
        assert resizer.fit(*size, Detail(*bounds))[2:4] == (rows // 2, columns // 2)


def test_no_request_passes_the_operators_limit(checkpoint):
    resizer = tower_of(checkpoint("qwen3-vl"), 50).resizer
    for size in sizes(20):
        assert 0 < resizer.fit(*size, Detail(10**9, 10**10, 10**10)).tokens <= 50
        assert resizer.fit(*size, Detail(max_pixels=1)).tokens == 1


@pytest.mark.hub
def test_smolvlm_fits_2_gib_and_a_refusal_advises_only_what_can_help():
    def plan(memory, max_image_tokens):
        return plan_encoder(
            Checkpoint(SMOLVLM), EngineSettings("cpu", memory=memory, max_image_tokens=max_image_tokens)
        )

    assert plan("2GiB", 64).budget.kv_tokens > 64
    for memory, advice in ("2GiB", "or lower --max-image-tokens"), ("1GiB", "Raise --memory$"):
        with pytest.raises(StartupError, match=advice):
            plan(memory, None)
