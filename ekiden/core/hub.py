"""One commit of a model on the Hugging Face hub, whose files are downloaded into the hub's local cache."""

import logging
import queue
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil
from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    model_info,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from ekiden.core.errors import StartupError
from ekiden.core.progress import Progress

log = logging.getLogger(__name__)

_THREADS = 8
_RETRY_SECONDS = 1, 4  # Before the second attempt and the third. Within each, the library resumes five times.


class _ShardProgress(Progress):
    log_seconds = 15.0  # Several run at once.


class HubRepo:
    """Resolves a branch, tag or commit once. Every file then comes from that commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        try:
            self.folder = self._download("config.json", revision).parent
        except Exception as error:  # As in `_download`.
            raise self._explain(error, "config.json", revision) from None
        self.commit = self.folder.name

    def is_settled(self, filename: str) -> bool:
        """Whether the cache has the file, or knows that the model lacks it."""
        return try_to_load_from_cache(self._name, filename, revision=self.commit) is not None

    @cached_property
    def is_away(self) -> bool:
        """Whether the hub is unreachable, failing or rate-limiting. It is asked once, where a download would insist."""
        if is_offline_mode():
            return True
        try:
            get_hf_file_metadata(hf_hub_url(self._name, "config.json", revision=self.commit))
        except Exception as error:  # As in `_download`.
            if (status := _http_status(error)) is None or _is_outage(status):
                log.warning("the hub does not serve now, so the cached files of %s are taken to be all", self._name)
                return True
        return False

    def fetch(self, filename: str, progress: type[Progress] = Progress, stop: threading.Event | None = None) -> None:
        """Download a file, unless the model lacks it."""
        try:
            self._download(filename, self.commit, progress, stop)
        except Exception as error:  # As in `_download`.
            if not self._is_absent(filename, error):
                raise self._explain(error, filename, self.commit) from None

    def fetch_all(self, filenames: Collection[str], what: str) -> None:
        """Download several files at a time. The first error, or Ctrl-C, ends the wait at once."""
        waiting, stop = queue.SimpleQueue[str](), threading.Event()
        outcomes = queue.SimpleQueue[Exception | None]()

        def work() -> None:
            try:
                while not stop.is_set():
                    self.fetch(waiting.get_nowait(), _ShardProgress, stop)
                    outcomes.put(None)
            except queue.Empty:
                return
            except Exception as error:
                outcomes.put(error)

        for filename in filenames:
            waiting.put(filename)
        try:
            # Not an executor, as in snapshot_download: Python would not exit until the files under way had arrived.
            for _ in range(min(_THREADS, len(filenames))):
                threading.Thread(target=work, daemon=True).start()
            for _ in Progress(filenames, f"fetching {what}"):
                if error := outcomes.get():
                    raise error
        except BaseException:
            stop.set()
            self._remove_partial_files()
            raise

    def _download(
        self,
        filename: str,
        revision: str | None,
        progress: type[Progress] = Progress,
        stop: threading.Event | None = None,
    ) -> Path:
        pauses = iter(_RETRY_SECONDS)
        while True:
            try:
                return Path(hf_hub_download(self._name, filename, revision=revision, tqdm_class=progress))
            except Exception as error:  # Those of its HTTP client and of Xet have no common base.
                if (stop and stop.is_set()) or not _has_dropped(error) or (pause := next(pauses, None)) is None:
                    raise
                log.warning("the download of %s has failed, and starts again: %s", filename, error)
                time.sleep(pause)

    def _remove_partial_files(self) -> None:
        """Delete what this process was downloading. No later download resumes it, and each may be gigabytes."""
        blobs = (self.folder.parents[1] / "blobs").resolve()
        for file in psutil.Process().open_files():
            if (path := Path(file.path)).parent == blobs and path.suffix == ".incomplete":
                path.unlink(missing_ok=True)

    def _is_absent(self, filename: str, error: Exception) -> bool:
        """Whether a failed download means that the model has no such file."""
        if isinstance(error, LocalEntryNotFoundError) and is_offline_mode():
            return True
        if (status := _http_status(error)) != 403 or isinstance(error, GatedRepoError):
            return status == 404
        with suppress(OSError):  # Some mirrors answer 403 for a missing file too, so only the list of files can tell.
            files = model_info(self._name, revision=self.commit).siblings
            return bool(files) and all(file.rfilename != filename for file in files or ())
        return False

    def _explain(self, error: Exception, filename: str, revision: str | None) -> StartupError:
        name, status = self._name, _http_status(error)
        if isinstance(error, HFValidationError):
            return StartupError(f"{name} is not a folder, and not the name of a model on the hub")
        if isinstance(error, GatedRepoError):
            return StartupError(f"{name} is gated: accept its terms on the hub, and set HF_TOKEN")
        if isinstance(error, RevisionNotFoundError):
            return StartupError(f"{name} has no branch, tag or commit {revision!r}. Check --revision")
        if status and not _is_outage(status):
            return StartupError(
                f"{name} is not a folder, and for its {filename} the hub answered {status}. "
                f"Check the name{' and --revision' if revision else ''}; a private or gated model needs HF_TOKEN"
            )
        if status or isinstance(error, LocalEntryNotFoundError):
            reason = f"answered {status}. Try again later" if status else "could not be reached"
            reason = "may not be asked, as HF_HUB_OFFLINE is set" if is_offline_mode() else reason
            return StartupError(f"{name} is not a folder, its {filename} is not cached, and the hub {reason}")
        return StartupError(f"{filename} of {name} could not be downloaded: {error}")


def _has_dropped(error: Exception) -> bool:
    """Whether a transfer broke off. The library has already retried a hub that it could not reach at all."""
    if isinstance(error, LocalEntryNotFoundError | ValueError):
        return False
    if status := _http_status(error):
        return status >= 500
    return isinstance(error, ConnectionError | TimeoutError) or not getattr(error, "errno", None)  # Not a full disk.


def _is_outage(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _http_status(error: Exception) -> int | None:
    answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    return answer.response.status_code if isinstance(answer, HfHubHTTPError) else None
