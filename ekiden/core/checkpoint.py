"""A model's files, from a folder or the Hugging Face hub. Only what is asked for is downloaded."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from ekiden.core.errors import StartupError
from ekiden.core.progress import Progress

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._unknown: set[str] = set()
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            self.folder = self._download_config().parent
        self.config = self.read_json("config.json")
        if not self.config:
            raise StartupError(f"{name} has no config.json, so it is not a Hugging Face model folder")

    @property
    def config_digest(self) -> str:
        """Tells apart models that share a Redis, without reading their weights."""
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self.config

    @property
    def image_settings(self) -> dict[str, Any]:
        """The image processor's. Empty if the checkpoint has none."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested or self.read_json("preprocessor_config.json")

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        ids: list[int] = []
        for source in self.config, self._generation_config:
            value = source.get("eos_token_id")
            ids += [value] if isinstance(value, int) else value or []
        return tuple(sorted(set(ids)))

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        return {key: value for key in _SAMPLING_DEFAULTS if (value := self._generation_config.get(key)) is not None}

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    def weight_files(self) -> list[Path]:
        if single := self.find("model.safetensors"):
            return [single]
        shards = sorted(set(self.read_json("model.safetensors.index.json").get("weight_map", {}).values()))
        if not shards:
            raise StartupError(f"{self.name} has no model.safetensors or index of shards; only safetensors are loaded")
        return [self.require(shard) for shard in Progress(shards, "fetching shards")]

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise StartupError(f"{self.name} lacks the file {filename}")

    def find(self, filename: str) -> Path | None:
        path = self.folder / filename
        # The folder is named after its commit, so every file comes from the same one.
        commit = self.folder.name
        if self._on_hub and try_to_load_from_cache(self.name, filename, revision=commit) is None:
            try:
                hf_hub_download(self.name, filename, revision=commit, tqdm_class=Progress)
            except OSError as error:
                if not _means_absent(error):
                    raise self._explain(error, filename) from None
        return path if path.exists() else None

    def seems_to_have(self, filename: str) -> bool:
        """Also false if the hub cannot be asked, which is tried only once."""
        if filename not in self._unknown:
            with suppress(StartupError):
                if self.find(filename):
                    return True
        self._unknown.add(filename)
        return False

    def read_json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(filename)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return content

    def _download_config(self) -> Path:
        try:
            return Path(hf_hub_download(self.name, "config.json"))
        except (HFValidationError, OSError) as error:
            raise self._explain(error, "config.json") from None

    def _explain(self, error: Exception, filename: str) -> StartupError:
        if isinstance(error, HFValidationError):
            return StartupError(f"{self.name} is not a folder, and not the name of a model on the hub")
        if isinstance(error, GatedRepoError):
            return StartupError(f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN")
        if isinstance(error, HfHubHTTPError):
            reason = f"the hub answered {error.response.status_code}"
        elif isinstance(error, LocalEntryNotFoundError):
            reason = "the hub could not be reached, or refused"
        else:
            return StartupError(f"{filename} of {self.name} could not be downloaded: {error}")
        return StartupError(
            f"{self.name} is not a folder, and for its {filename} {reason}. "
            "Check the name; a private or gated model needs HF_TOKEN"
        )


def _means_absent(error: OSError) -> bool:
    """Mirrors of the hub may answer 403 for a file that the model does not have."""
    if isinstance(error, LocalEntryNotFoundError) and is_offline_mode():
        return True
    answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    refused = isinstance(answer, HfHubHTTPError) and answer.response.status_code in (403, 404)
    return refused and not isinstance(answer, GatedRepoError)
