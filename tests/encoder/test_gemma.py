"""Gemma's towers and prompts, against transformers."""

import json
from array import array

import pytest
import torch
from PIL import Image
from transformers import AutoConfig

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.images import LOW_DETAIL, MODELS_DETAIL, Detail, expand_images
from ekiden.core.tokenizer import Tokenizer
from ekiden.encoder_service.graphs import EncoderGraphs
from ekiden.models.registry import build_model, build_tower
from ekiden.models.weights import Weights, open_weights
from ekiden.router.inputs.processor_options import ProcessorOptions
from tests.checkpoints import edit_checkpoint
from tests.encoder.test_fit import sizes, tower_of
from tests.vision import Reference, gemma_processor, picture, prepare, said

NAMES = "gemma3-vl", "gemma4-vl", "gemma4-clipped-vl"
PICTURES = picture(300, 200, 0), picture(7, 900, 1)


def embed(folder):
    planned = tower_of(folder).weights
    model = Checkpoint(str(folder))
    tower = build_tower(model, open_weights(planned, model, torch.device("cpu")), None)
    return torch.cat(EncoderGraphs(tower, [300], 8, eager=True).encode([prepare(tower, one) for one in PICTURES]))


@pytest.mark.parametrize("name", NAMES)
def test_embeddings_agree_with_transformers(checkpoint, name):
    reference = Reference(checkpoint(name))
    inputs = reference.inputs([said(*PICTURES)])
    with torch.no_grad():
        pixels = {key: inputs[key] for key in inputs.keys() & {"pixel_values", "image_position_ids"}}
        expected = torch.cat(list(reference.model.get_image_features(**pixels).pooler_output))
    torch.testing.assert_close(embed(checkpoint(name)), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("tower", "projector"),
    [
        ("vision_tower.vision_model.", "multi_modal_projector."),  # As published.
        ("model.vision_tower.vision_model.", "model.multi_modal_projector."),
        ("model.vision_tower.", "model.multi_modal_projector."),
    ],
)
def test_gemma_3s_tower_loads_under_the_names_of_any_transformers(checkpoint, tmp_path, tower, projector):
    def rename(tensors):
        for name in list(tensors):
            for mark, prefix in ("vision_tower.", tower), ("multi_modal_projector.", projector):
                if mark in name:
                    tensors[prefix + name.partition(mark)[2].removeprefix("vision_model.")] = tensors.pop(name)

    assert torch.equal(
        embed(edit_checkpoint(checkpoint(NAMES[0]), tmp_path / "m", rename)), embed(checkpoint(NAMES[0]))
    )


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("text", ["@", "a@b", "a\n@\nb", "@@", "@\n\n@ \n", "a" + "\n" * 9 + "@" + "\n" * 7 + "b"])
def test_a_prompt_has_the_processors_ids(checkpoint, name, text):
    folder = checkpoint(name)
    tokenizer, processor = (
        Tokenizer(Checkpoint(str(folder))),
        gemma_processor(folder, AutoConfig.from_pretrained(folder)),
    )
    pictures, text = list(PICTURES[: text.count("@")]), text.replace("@", processor.image_token)
    layouts = [tower_of(folder).resizer.fit(*one.size, MODELS_DETAIL).layout for one in pictures]
    ids, images = expand_images(array("I", tokenizer.encode_markup(text)), layouts, tokenizer)
    assert [ids.tolist()] == processor(text=text, images=[pictures])["input_ids"]
    positions = [position for position, token in enumerate(ids) if token == processor.tokenizer.image_token_id]
    assert [position for image in images for position in image.positions()] == positions


@pytest.mark.parametrize(
    ("limit", "detail", "budget"),
    [
        (None, MODELS_DETAIL, 140),
        (None, ProcessorOptions(max_soft_tokens=1120).detail, 1120),
        (600, Detail(max_soft_tokens=1120), 560),
        (100, MODELS_DETAIL, 70),
        (None, LOW_DETAIL.within(Detail(max_soft_tokens=1120)), 560),  # A token has 18 x 18 pixels here.
        (None, Detail(max_pixels=10**9), 140),
        (None, Detail(max_pixels=1), 70),
    ],
)
def test_gemma_4_takes_the_largest_budget_within_every_bound(checkpoint, limit, detail, budget):
    tower = tower_of(checkpoint("gemma4-clipped-vl"), limit)
    for size in sizes(3):
        blank = Image.new("RGB", size)
        (expected,) = tower.resizer.processor([blank], max_soft_tokens=budget)["num_soft_tokens_per_image"]
        assert prepare(tower, blank, detail).tokens == expected <= tower.resizer.max_tokens


@pytest.mark.parametrize(
    ("name", "limit", "settings", "problem"),
    [
        ("gemma3-vl", 35, {}, "--max-image-tokens is 35, but this model's least is 36"),
        ("gemma4-vl", 69, {}, "--max-image-tokens is 69, but this model's least is 70"),
        ("gemma3-vl", None, {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma4-vl", None, {"max_soft_tokens": 100}, "max_soft_tokens"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(checkpoint, tmp_path, name, limit, settings, problem):
    (tmp_path / "config.json").write_text((checkpoint(name) / "config.json").read_text())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(StartupError, match=problem):
        build_tower(Checkpoint(str(tmp_path)), Weights(torch.float32), limit)


def test_gemma_4_without_a_tower_is_a_text_model(checkpoint, tmp_path):
    model = Checkpoint(str(edit_checkpoint(checkpoint("gemma4-vl"), tmp_path / "m", vision_config=None)))
    assert build_model(model, Weights(torch.float32)).images is None
    with pytest.raises(StartupError, match="is a text model"):
        build_tower(model, Weights(torch.float32), None)
