"""Chunked prefill: how a step's token budget is divided between streams, long prompts and short ones."""

from itertools import accumulate, takewhile

from ekiden.scheduler.sequence import Sequence, queue_order

# However many streams there are, prompts get this share of a step.
_LEAST_PROMPT_SHARE = 1 / 8


class TokenBudget:
    """One step's tokens, and the running sequences that want some.

    Streams get their token first, so that no prompt stalls them. Up to half of the rest goes to prompts that
    overtake, shortest first, and the remainder goes in queue order, so that none starves. A prompt overtakes an older
    one at least twice as long: sharing steps with a shorter one would raise their mean time to first token.
    Only an image that must be computed whole may take the streams' share, once its prompt is the first.
    """

    def __init__(self, tokens: int, running: list[Sequence]) -> None:
        self._tokens = tokens
        # With the tokens that each could compute now. A stream has several if its accepted drafts must be replayed.
        self._streams: dict[Sequence, int] = {}
        self._prompts: dict[Sequence, int] = {}
        self._stream_tokens = 0
        for sequence in running:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        if (wanted := sequence.num_new_tokens) == 1 or (wanted and sequence.is_streaming):
            self._streams[sequence] = wanted
            self._stream_tokens += wanted
        elif wanted:
            self._prompts[sequence] = wanted

    def would_serve(self, sequence: Sequence, wanted: int) -> bool:
        """Whether a waiting sequence would get tokens. If not, it had better wait: the prefix cache may gain some."""
        if wanted <= 1 or sum(self._ahead_of(sequence)) < max(1, self._prompt_tokens):
            return True
        shorter = sum(tokens for tokens in self._prompts.values() if tokens <= wanted)
        return shorter < self._prompt_tokens // 2 and self._overtakes(sequence, wanted)

    def starved(self) -> set[Sequence]:
        """The prompts that others leave no tokens for."""
        return self._prompts.keys() - {sequence for sequence, _ in self.divide()} if self._prompts else set()

    def divide(self) -> list[tuple[Sequence, int]]:
        """The sequences that get tokens, and how many."""
        counts = dict.fromkeys(sorted(self._prompts, key=queue_order), 0)
        left = self._prompt_tokens

        def give(sequence: Sequence, most: int) -> None:
            nonlocal left
            count = sequence.image_around(min(counts[sequence] + most, self._prompts[sequence])).start
            left -= count - counts[sequence]
            counts[sequence] = count

        if sum(self._prompts.values()) > left:
            if (first := next(iter(counts))).whole_images:
                left = max(left, least := first.image_around(1).stop)
                give(first, least)
            for_queue_order = left - left // 2
            for sequence, wanted in sorted(self._prompts.items(), key=lambda entry: entry[1]):
                if left > for_queue_order and self._overtakes(sequence, wanted):
                    give(sequence, left - for_queue_order)
        for sequence in counts:
            give(sequence, left)
        streams = list(self._streams.items())
        if self._stream_tokens > (room := self._tokens - sum(counts.values())):
            starts = takewhile(room.__gt__, accumulate(self._streams.values(), initial=0))
            streams = [(one, min(wanted, room - start)) for (one, wanted), start in zip(streams, starts, strict=False)]
        return [*streams, *(entry for entry in counts.items() if entry[1])]

    @property
    def _prompt_tokens(self) -> int:
        return max(self._tokens - self._stream_tokens, int(self._tokens * _LEAST_PROMPT_SHARE))

    def _ahead_of(self, sequence: Sequence) -> list[int]:
        place = queue_order(sequence)
        return [tokens for other, tokens in self._prompts.items() if queue_order(other) <= place]

    def _overtakes(self, sequence: Sequence, wanted: int) -> bool:
        is_outranked = any(other.priority < sequence.priority for other in self._prompts)
        return not is_outranked and 2 * wanted <= max(self._ahead_of(sequence), default=0)
