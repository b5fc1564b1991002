"""The TP leader's calls to its followers. Each call goes to all of them, and losing one loses all."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import Any

from ekiden.core.errors import EkidenError
from ekiden.parallel.channel import Channel, ChannelClosedError


class RankError(EkidenError):
    """A TP follower failed a call, or was lost."""


class TpFollowers:
    def __init__(self, channels: Mapping[int, Channel]) -> None:
        self.lost: Future[str] = Future()  # The reason. It is cancelled by `close`.
        self.drain_requested: Future[None] = Future()  # Done once a follower has had SIGTERM.
        self._channels = dict(sorted(channels.items()))
        self._ids = count()
        self._pending: dict[int, Future[Any]] = {}
        self._lock = threading.RLock()
        for rank, channel in channels.items():
            threading.Thread(target=self._listen, args=(rank, channel), daemon=True).start()

    def ask(self, method: str, **arguments: object) -> list[Future[Any]]:
        """Call a method of `TpFollower` on every follower, and return a future for each.

        A follower starts calls in the order in which they were made.
        """
        futures: list[Future[Any]] = []
        for channel in self._channels.values():
            with self._lock:
                id_ = next(self._ids)
                futures.append(self._pending.setdefault(id_, Future()))
                if self.lost.done():
                    self._fail_pending()
            channel.send({"id": id_, "order": method, "arguments": arguments})
        return futures

    def close(self) -> None:
        self._end(None)

    def _listen(self, rank: int, channel: Channel) -> None:
        try:
            while "fatal" not in (reply := channel.receive()):
                if "drain" in reply:
                    with suppress(InvalidStateError):  # The worker is stopping already.
                        self.drain_requested.set_result(None)
                    continue
                with self._lock:
                    future = self._pending.pop(reply["id"], None)
                if future and "error" in reply:
                    future.set_exception(RankError(f"rank {rank}: {reply['error']}"))
                elif future:
                    future.set_result(reply["result"])
            self._end(f"rank {rank}: {reply['fatal']}")
        except ChannelClosedError as error:
            self._end(f"rank {rank} {error}")

    def _end(self, reason: str | None) -> None:
        with self._lock:
            if not self.lost.done():
                self.lost.set_result(reason) if reason else self.lost.cancel()
                for channel in self._channels.values():
                    channel.close()
            self._fail_pending()

    def _fail_pending(self) -> None:
        while self._pending:
            reason = "the ranks have been shut down" if self.lost.cancelled() else self.lost.result()
            self._pending.popitem()[1].set_exception(RankError(reason))
