"""Each sequence's grammar matcher on every rank. No rank compiles a grammar inside a step."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from itertools import count
from typing import Any

from ekiden.core.threads import in_new_thread
from ekiden.engine.grammar_bitmasks import GrammarBitmasks
from ekiden.parallel.followers import TpFollowers
from ekiden.scheduler.sequence import Sequence


class Matchers:
    """Its calls go through the thread that launches steps, so every rank gets them in order with those."""

    def __init__(self, bitmasks: GrammarBitmasks, launcher: Executor, followers: TpFollowers | None) -> None:
        self.suspects = bitmasks.suspects
        self._bitmasks, self._launcher, self._followers, self._ids = bitmasks, launcher, followers, count(1)

    @contextmanager
    def open(self, sequence: Sequence) -> Iterator[Future[object]]:
        """Keep the sequence's matchers during the `with`. It may be scheduled once the future is done."""
        assert sequence.sampling
        sequence.matcher_id = id_ = next(self._ids)
        try:
            yield self._call("prepare", id_, sequence.sampling.grammar, sequence.tokens[sequence.prompt_length :])
        finally:
            self._launcher.submit(self._start, "forget", id_)

    def mask_ahead(self, sequence: Sequence) -> Future[object]:
        """Make the next mask of a sequence that is in no step, and say whether that was slow."""
        return self._call("mask_ahead", sequence.matcher_id)

    def _call(self, method: str, *arguments: Any) -> Future[object]:
        """Call a method of `GrammarBitmasks`. The result is this rank's, once all have one."""
        started = self._launcher.submit(self._start, method, *arguments)
        return in_new_thread(lambda: [reply.result() for reply in started.result()][-1])

    def _start(self, method: str, *arguments: Any) -> list[Future[Any]]:
        replies = self._followers.ask("bitmasks", call=method, arguments=arguments) if self._followers else []
        return [*replies, getattr(self._bitmasks, method)(*arguments)]
