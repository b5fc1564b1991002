"""Keeps the services that share a Redis on one commit of their model, though its branch moves."""

import hmac
import logging
import re
import threading
from collections.abc import Callable

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ekiden.core.access import Access

log = logging.getLogger(__name__)

_TTL_SECONDS = 60
_RENEW_SECONDS = 1.0
_TIMEOUT_SECONDS = 2
_COMMIT = re.compile(r"[0-9a-f]{40}")


class RevisionPin:
    """The commit that a branch or tag stands for in one Redis.

    The first service writes it, and all renew it while they run, which also restores it in an emptied Redis.
    It is signed with the cluster secret, or whoever can write to Redis could choose the weights.
    """

    def __init__(self, url: str, access: Access, model: str, revision: str | None) -> None:
        self._access, self._revision = access, revision or "main"
        self._key = f"ekiden:revisions:{model}@{self._revision}"
        self._redis = redis.Redis.from_url(
            url,
            decode_responses=True,
            encoding_errors="replace",
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1),
        )
        self._released = threading.Event()

    def hold(self, resolve: Callable[[], str]) -> str:
        """Return the cluster's commit, and keep it pinned. `resolve` asks the hub, if no service has yet."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        commit = ""
        try:
            if not (commit := self._verified(self._redis.get(self._key))):
                commit = resolve()
                commit = self._offer(commit) or commit
        except redis.RedisError as error:
            log.warning("Redis cannot be used, so this service resolves %s by itself: %s", self._revision, error)
            commit = commit or resolve()
        threading.Thread(target=self._renew, args=[commit], daemon=True).start()
        return commit

    def release(self) -> None:
        self._released.set()

    def _offer(self, commit: str) -> str:
        """Pin the commit unless one is pinned. Returns the one that is, or "" if its signature is wrong."""
        self._redis.set(self._key, self._signed(commit), nx=True, ex=_TTL_SECONDS)
        return self._verified(self._redis.get(self._key))

    def _renew(self, commit: str) -> None:
        reported = {commit, ""}
        while not self._released.wait(_RENEW_SECONDS):
            try:
                if (pinned := self._offer(commit)) == commit:
                    self._redis.expire(self._key, _TTL_SECONDS)
            except redis.RedisError:  # Service discovery logs the outage.
                self._redis.connection_pool.disconnect()  # After a failover, its address leads to the new primary.
                continue
            if pinned not in reported:
                reported.add(pinned)
                log.warning(
                    "others take %s for %s, and this service has %s. Restart it", self._revision, pinned, commit
                )
        self._redis.close()

    def _signed(self, commit: str) -> str:
        return f"{commit} {self._access.sign(f'{self._key} is {commit}')}"

    def _verified(self, entry: object) -> str:
        commit = str(entry).partition(" ")[0]
        is_valid = _COMMIT.fullmatch(commit) and hmac.compare_digest(self._signed(commit).encode(), str(entry).encode())
        return commit if is_valid else ""
