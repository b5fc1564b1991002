"""Where in a forward pass the runner ends a time slice. A CPU has no events or graphs, so stand-ins list the calls."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.engine.engine import Engine
from ekiden.engine.shapes import BatchShape, GraphShapes
from ekiden.engine.time_slicer import TimeSlice
from ekiden.models.layers import Norm
from ekiden.scheduler.step import Step
from tests.plans import plan_for


@pytest.fixture(scope="module")
def runner(checkpoint):
    """Of six sublayers, of which the fifth is the last to keep a cache."""
    model = checkpoint("nemotron-h")
    with closing(
        Engine(Checkpoint(str(model)), plan_for(model, device="cpu", memory="700MiB", draft="none"))
    ) as engine:
        assert (engine.runner._model.num_sublayers, engine.runner._model.last_mixer) == (6, 4)
        yield engine.runner


@pytest.fixture
def calls(runner, monkeypatch):
    """Each sublayer begins with a norm, and the final norm follows them."""
    calls, normalize = [], Norm.__call__
    norms = [sublayer._norm for sublayer in runner._model._sublayers] + [runner._model._final_norm]
    monkeypatch.setattr(Norm, "__call__", lambda norm, *x: calls.append(norms.index(norm)) or normalize(norm, *x))
    event = SimpleNamespace(record=lambda: calls.append("near end"))
    time_slicer = SimpleNamespace(take=lambda: TimeSlice(None, event))
    monkeypatch.setattr(runner, "time_slicer", time_slicer)
    return calls


@pytest.mark.parametrize(
    ("samples", "expected"), [(True, [0, 1, 2, 3, "near end", 4, 5, 6]), (False, [0, 1, "near end", 2, 3, 4])]
)
def test_an_eager_step_records_its_event_two_sublayers_before_the_end(runner, calls, samples, expected):
    with torch.no_grad():
        runner.launch(Step(chunks=[(0, 0, 3, samples)]))
    assert calls == expected


@pytest.mark.parametrize(
    ("samples", "expected"), [(True, [[0, 1, 2, 3, 4, 5, 6], "near end"]), (False, [[0, 1], "near end", [2, 3, 4]])]
)
def test_graphs_are_cut_there_unless_sampling_follows_them(runner, calls, monkeypatch, samples, expected):
    class Graph:
        def pool(self):
            return None

        def capture_begin(self, *_, **__):
            calls.clear()

        def capture_end(self):
            self.captured = list(calls)

        def replay(self):
            calls.append(self.captured)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(runner, "_graphs", None)
    monkeypatch.setattr(runner, "_shapes", replace(runner._shapes, samples=samples))
    monkeypatch.setitem(vars(runner._shapes), "sample_sizes", (1,) if samples else ())
    monkeypatch.setattr(runner.inputs, "graph_shapes", GraphShapes([], [BatchShape(3, 0, 0, 1)]))
    monkeypatch.setattr(runner.inputs, "load_padding", lambda _: runner.launch(Step(chunks=[(0, 0, 3, False)])))
    with torch.no_grad():
        runner.prepare()
        calls.clear()
        runner.launch(Step(chunks=[(0, 0, 3, False)]))
    assert calls == expected
