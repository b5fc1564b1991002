"""Speculative decoding: how many drafts each stream gets, by measured acceptance and measured step times."""

import math
from collections import abc, deque
from statistics import median_low

from ekiden.scheduler.limits import DraftLimits
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import StepKind

# Streams are ranked by their streak, as right drafts come in runs: of 0, 1, up to 3, and more.
_RANKS = 4
# Counts fade, so that a drafter that was given up is tried again. Until then its rate is taken for a half.
_FADING_STEPS, _FADING = 64, 0.85
_PRIOR_RATE, _PRIOR_TRIALS = 0.5, 2
_LEAST_CHANCE, _LEAST_GAIN = 0.1, 1.03
# A kind of step is timed by its last few, and forgotten if it has not run for long.
_LEAST_TIMINGS, _MOST_TIMINGS, _FORGETTING_STEPS = 2, 5, 1024
_SIZES_PER_DOUBLING = 3
# Trials that lose may take this share of the time, and this share of what drafts gain.
_TRIAL_SHARE, _REINVESTED = 0.005, 0.2
_NO_DRAFTS = (0,) * _RANKS


class DraftPolicy:
    """Chooses the drafts that yield the most tokens a second, down to none.

    No time is modelled, as it depends on the model, the device and the load. A kind of step that could win is tried.
    """

    def __init__(self, limits: DraftLimits) -> None:
        self._limits, self._steps = limits, 0
        self._tried, self._right = ([[0.0] * (limits.most + 1) for _ in range(_RANKS)] for _ in range(2))
        self._timings: dict[StepKind, deque[float]] = {}
        self._last_run: dict[StepKind, int] = {}
        self._trial: tuple[StepKind, float] | None = None  # The one under way, with the seconds past which it loses,
        self._allowance = 0.0  # and those that trials may still lose, up to a step's.
        self._gain = 0.0  # Of the last choice over a step without drafts.

    def choose(self, streams: list[Sequence], room: int, is_timed: bool) -> tuple[list[int], StepKind | None]:
        """Each stream's drafts, and the kind of the step if it is to be timed. Only one without prompts can be."""
        if self._limits.always or not streams:
            return [self._limits.most] * len(streams), None
        ranks = [min(stream.streak.bit_length(), _RANKS - 1) for stream in streams]
        lengths, kind = self._search([ranks.count(rank) for rank in range(_RANKS)], room, is_timed)
        return [lengths[rank] for rank in ranks] if any(lengths) else [], kind if is_timed else None

    def score(self, sequence: Sequence, drafts: abc.Sequence[int], tokens: abc.Sequence[int]) -> int:
        """Count the leading drafts that equal the target's tokens, and learn from them."""
        rank = min(sequence.streak.bit_length(), _RANKS - 1)
        for depth, draft in enumerate(drafts):
            self._tried[rank][depth] += 1
            if draft != tokens[depth]:
                sequence.streak = 0
                return depth
            self._right[rank][depth] += 1
        sequence.streak += len(drafts)
        return len(drafts)

    def note(self, kind: StepKind, seconds: float) -> None:
        """Count a step that has run."""
        self._steps += 1
        self._allowance = min(self._allowance + (_TRIAL_SHARE + _REINVESTED * self._gain) * seconds, seconds)
        if self._trial and self._trial[0] == kind:
            self._allowance, self._trial = self._allowance - max(0, seconds - self._trial[1]), None
        self._timings.setdefault(kind, deque(maxlen=_MOST_TIMINGS)).append(seconds)
        self._last_run[kind] = self._steps
        if self._steps % _FADING_STEPS == 0:
            for counts in *self._tried, *self._right:
                counts[:] = [count * _FADING for count in counts]
            for old in [kind for kind, step in self._last_run.items() if self._steps - step > _FORGETTING_STEPS]:
                del self._timings[old], self._last_run[old]

    def _search(self, streams_by_rank: list[int], room: int, may_try: bool) -> tuple[abc.Sequence[int], StepKind]:
        """Add drafts from the likeliest on. Returns the best number for each rank, and the kind of such a step."""
        streams = sum(streams_by_rank)
        best = _NO_DRAFTS, (kind := StepKind(_size(streams), _size(streams), 0))
        self._gain = 0
        if not (seconds := self._seconds(kind)):
            return best
        plain_rate = streams / seconds
        best_rate, lengths, drafts, tokens = _LEAST_GAIN * plain_rate, [0] * _RANKS, 0, float(streams)
        chances = [(chance, rank) for rank in range(_RANKS) if streams_by_rank[rank] for chance in self._chances(rank)]
        for chance, rank in sorted(chances, reverse=True):
            if (drafts := drafts + streams_by_rank[rank]) > room:
                break
            lengths[rank] += 1
            tokens += chance * streams_by_rank[rank]
            kind = StepKind(kind.streams, _size(streams + drafts), max(lengths))
            measured = self._seconds(kind)
            # One that was never timed takes at least as long as the last with fewer drafts.
            if tokens / (seconds := measured or seconds) > best_rate:
                if measured:
                    best, best_rate = (tuple(lengths), kind), tokens / seconds
                    self._gain = best_rate / plain_rate - 1
                elif may_try and not self._trial and (self._allowance >= 0 or kind in self._timings):
                    self._trial = kind, tokens / best_rate
                    return lengths, kind
        return best

    def _chances(self, rank: int) -> abc.Iterator[float]:
        """For each further draft of a stream of this rank, the chance that it is accepted."""
        chance, rate = 1.0, _PRIOR_RATE
        for tried, right in zip(self._tried[rank][:-1], self._right[rank], strict=False):
            rate = (right + _PRIOR_TRIALS * rate) / (tried + _PRIOR_TRIALS)
            if (chance := chance * rate) < _LEAST_CHANCE:
                return
            yield chance

    def _seconds(self, kind: StepKind) -> float | None:
        timings = self._timings.get(kind, ())
        return median_low(timings) if len(timings) >= _LEAST_TIMINGS else None


def _size(count: int) -> int:
    return round(_SIZES_PER_DOUBLING * math.log2(count))
