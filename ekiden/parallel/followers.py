"""A worker's other ranks, as its first sees them. It gives each order to all, and loses all if it loses one."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import count
from typing import Any

from ekiden.core.errors import EkidenError
from ekiden.parallel.channel import Channel, ChannelClosedError


class RankError(EkidenError):
    """A rank could not carry out an order."""


class TpFollowers:
    def __init__(self, channels: Mapping[int, Channel]) -> None:
        self.lost: Future[str] = Future()  # The reason. It is cancelled by `close`.
        self._channels = dict(sorted(channels.items()))
        self._ids = count()
        self._awaited: dict[int, Future[Any]] = {}
        self._lock = threading.RLock()
        for rank, channel in channels.items():
            threading.Thread(target=self._listen, args=(rank, channel), daemon=True).start()

    def ask(self, order: str, **arguments: object) -> list[Future[Any]]:
        """Each rank's answer. They start on their orders in the order given."""
        answers: list[Future[Any]] = []
        for channel in self._channels.values():
            with self._lock:
                id_ = next(self._ids)
                answers.append(self._awaited.setdefault(id_, Future()))
                if self.lost.done():
                    self._fail_awaited()
            channel.send({"id": id_, "order": order, "arguments": arguments})
        return answers

    def close(self) -> None:
        self._end(None)

    def _listen(self, rank: int, channel: Channel) -> None:
        try:
            while "fatal" not in (reply := channel.receive()):
                with self._lock:
                    answer = self._awaited.pop(reply["id"], None)
                if answer and "error" in reply:
                    answer.set_exception(RankError(f"rank {rank}: {reply['error']}"))
                elif answer:
                    answer.set_result(reply["result"])
            self._end(f"rank {rank}: {reply['fatal']}")
        except ChannelClosedError as error:
            self._end(f"rank {rank} {error}")

    def _end(self, reason: str | None) -> None:
        with self._lock:
            if not self.lost.done():
                self.lost.set_result(reason) if reason else self.lost.cancel()
                for channel in self._channels.values():
                    channel.close()
            self._fail_awaited()

    def _fail_awaited(self) -> None:
        while self._awaited:
            reason = "the ranks have been shut down" if self.lost.cancelled() else self.lost.result()
            self._awaited.popitem()[1].set_exception(RankError(reason))
