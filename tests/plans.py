from dataclasses import replace

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.engine.plan import plan_workers


def plan_for(model, samples=True, **settings):
    return plan_workers(Checkpoint(str(model)), EngineSettings(**settings), [samples])[0]


def memory_for(model, blocks, samples=True, **settings):
    """The `--memory` that gives a worker exactly this many blocks. A recurrent model turns some into slots."""
    budget = plan_for(model, samples, **settings | {"memory": "64GiB"}).budget
    return replace(budget, slots=min(budget.slots, 8)).memory_for(blocks * 64)
