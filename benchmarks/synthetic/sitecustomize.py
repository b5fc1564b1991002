"""Forces the accepted length of drafts in the processes that have this folder on their PYTHONPATH.

The drafter runs and the model verifies as ever, but the answers are wrong. It is for measuring random weights.
"""

import os
import random
from collections.abc import Sequence as Tokens

from ekiden.scheduler.draft_policy import DraftPolicy
from ekiden.scheduler.sequence import Sequence

_LENGTH = float(os.environ["SYNTHETIC_ACCEPTANCE_LENGTH"])  # With the model's own token, as in vLLM.
_score, _random = DraftPolicy.score, random.Random(0)


def _forced_score(policy: DraftPolicy, sequence: Sequence, drafts: Tokens[int], tokens: Tokens[int]) -> int:
    right = int(_LENGTH - 1 + _random.random())
    return _score(policy, sequence, [*tokens[:right], -1][: len(drafts)], tokens)


DraftPolicy.score = _forced_score  # type: ignore[assignment]
