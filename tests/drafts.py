from contextlib import contextmanager

import pytest

from ekiden.scheduler.draft_policy import DraftPolicy


@contextmanager
def drafts_made():
    """Gives a dict that collects the drafts that engines in this process verify, by the tokens before them."""
    made, score = {}, DraftPolicy.score

    def record(policy, sequence, drafts, tokens):
        made[tuple(sequence.tokens)] = list(drafts)
        return score(policy, sequence, drafts, tokens)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DraftPolicy, "score", record)
        yield made
