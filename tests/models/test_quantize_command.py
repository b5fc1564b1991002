"""What `ekiden quantize` takes as a source and as a destination."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ekiden import StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.models.quantize import quantize_checkpoint, to_nvfp4
from ekiden.models.tensor_files import EMBEDDING, digest_weights
from tests.checkpoints import edit_checkpoint


def test_nvfp4_rounds_to_the_nearest_value_and_ties_to_even():
    row = torch.tensor([[6, 0.24, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, -0.75, -6, 0, 0, 0] + [0.0] * 16])
    written = to_nvfp4(row, amax=6)
    codes = torch.stack([written["weight_packed"] % 16, written["weight_packed"] // 16], dim=2).flatten()
    assert codes.tolist() == [7, 0, 0, 1, 2, 2, 4, 4, 6, 6, 7, 10, 15, 0, 0, 0] + [0] * 16
    assert written["weight_global_scale"].item() == 2688 / 6


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["nvfp4", "fp8"])
def test_a_gpu_writes_the_same_file_as_a_cpu(checkpoint, tmp_path, form):
    for device in "cpu", "cuda":
        quantize_checkpoint(Checkpoint(str(checkpoint("qwen2-wide"))), tmp_path / device, form, device)
    assert (tmp_path / "cpu/model.safetensors").read_bytes() == (tmp_path / "cuda/model.safetensors").read_bytes()


def test_quantize_overwrites_nothing_and_leaves_nothing_half_done(checkpoint, tmp_path):
    model = Checkpoint(str(shutil.copytree(checkpoint("qwen2-wide"), tmp_path / "model")))
    quantize_checkpoint(model, tmp_path / "fp8", "fp8")
    for source, out, form, cause in [
        (model, tmp_path / "model", "nvfp4", "is already there"),
        (model, tmp_path / "out", "int4", "must be nvfp4 or fp8"),
        (model, tmp_path / "model/config.json/out", "fp8", "could not be written"),
        (model, tmp_path / ("x" * 300), "fp8", "could not be written"),
        (Checkpoint(str(tmp_path / "fp8")), tmp_path / "out", "nvfp4", "is already quantised"),
        (Checkpoint(str(checkpoint("qwen2-sharded"))), tmp_path / "out", "nvfp4", "no matrix of .* a multiple of 16"),
    ]:
        with pytest.raises(StartupError, match=cause):
            quantize_checkpoint(source, out, form)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "fp8"}


def test_a_matrix_of_almost_nothing_has_finite_scales():
    assert all(part.float().isfinite().all() for part in to_nvfp4(torch.full((1, 16), 1e-37), amax=1e-37).values())


@pytest.mark.parametrize(("value", "cause"), [(torch.nan, "not finite"), (-torch.inf, "not finite"), (1e36, "damaged")])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "model.norm.weight", EMBEDDING])
def test_a_damaged_tensor_is_refused_by_name_whether_or_not_it_is_quantised(tiny, tmp_path, name, value, cause):
    model = edit_checkpoint(tiny, tmp_path / "model", lambda tensors: tensors[name].view(-1)[7].fill_(value))
    (out := tmp_path / "out").mkdir()
    with pytest.raises(StartupError, match=f"{name} in .* {cause}"):
        quantize_checkpoint(Checkpoint(str(model)), out, "nvfp4")
    assert not any(out.iterdir())


def test_a_bound_that_was_never_set_stays_infinite(tiny, tmp_path):
    bound = {"model.audio_tower.proj.input_max": torch.tensor(torch.inf)}
    model = edit_checkpoint(tiny, tmp_path / "model", lambda tensors: tensors.update(bound))
    quantize_checkpoint(Checkpoint(str(model)), tmp_path / "out", "fp8")
    assert bound.items() <= load_file(tmp_path / "out/model.safetensors").items()


def test_the_working_directory_is_filled_with_files_that_others_may_read(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantize_checkpoint(Checkpoint(str(tiny)), Path(), "fp8")
    assert {path.name for path in Path().iterdir()} == {path.name for path in tiny.iterdir()}
    assert len({path.stat().st_mode for path in Path().iterdir()}) == 1


def test_shards_may_have_one_name_in_several_folders(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(tiny / "model.safetensors")
    files = {name: f"{index % 2}/model.safetensors" for index, name in enumerate(tensors)}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        (model / file).parent.mkdir()
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, model / file)
    for source, out in (tiny, "one"), (model, "other"):
        quantize_checkpoint(Checkpoint(str(source)), tmp_path / out, "fp8")
    assert digest_weights(Checkpoint(str(tmp_path / "one"))) == digest_weights(Checkpoint(str(tmp_path / "other")))
