"""A model's files, from a folder or the Hugging Face hub. Only what is asked for is downloaded."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, model_info, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from ekiden.core.errors import StartupError
from ekiden.core.generation_config import read_sampling_defaults
from ekiden.core.progress import Progress


class Checkpoint:
    """A model's config and files. From the hub, each file is downloaded when it is first needed."""

    def __init__(self, name: str, download_weights: bool = True) -> None:
        self.name, self._download_weights = name, download_weights
        self.folder = Path(name).expanduser()
        self._not_found: set[str] = set()
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            self.folder = self._download_config().parent
        self.config = self.read_json("config.json")
        if not self.config:
            raise StartupError(f"{name} has no config.json, so it is not a Hugging Face model folder")

    def on_disk(self) -> "Checkpoint":
        """Return the files that are here by now, as a checkpoint that never asks the hub."""
        return Checkpoint(str(self.folder.absolute()))

    @property
    def config_digest(self) -> str:
        """A hash of config.json. It tells apart models that share a Redis, without reading their weights."""
        return _digest_json(self.config)

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self.config

    @property
    def image_settings(self) -> dict[str, Any]:
        """The image processor's config. Empty if the checkpoint has none."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested or self.read_json("preprocessor_config.json")

    @property
    def image_settings_digest(self) -> str:
        return _digest_json(self.image_settings)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The EOS token ids. As in transformers, those of generation_config.json replace those of config.json."""
        sources = self._generation_config, self.config, self.config.get("text_config") or {}
        ids: Any = next(
            (source["eos_token_id"] for source in sources if source.get("eos_token_id") not in (None, [])), []
        )
        return tuple(sorted({ids} if isinstance(ids, int) else set(ids)))

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that generation_config.json sets, or config.json if there is none."""
        return read_sampling_defaults(self._generation_config or self.config, self.name)

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    def weight_files(self, required: bool = True) -> list[Path]:
        """Return the safetensors files. Unless they are `required`, a checkpoint that is only a config has none."""
        if not (self._download_weights or any(self.folder.glob("*.safetensors"))):
            return []
        named = self.config.get("transformers_weights") or ""  # The config may name either file.
        if named.endswith(".safetensors"):
            return [self.require(named)]
        if not named and (single := self.find("model.safetensors")):
            return [single]
        shards = sorted(set(self.read_json(named or "model.safetensors.index.json").get("weight_map", {}).values()))
        if required and not shards:
            raise StartupError(f"{self.name} has no model.safetensors or index of shards; only safetensors are loaded")
        if not self._download_weights:
            return [path for shard in shards if (path := self.folder / shard).exists()]
        # Not snapshot_download: its threads would make Ctrl-C wait until the shards under way have arrived.
        return [self.require(shard) for shard in Progress(shards, "fetching shards")]

    def require(self, filename: str) -> Path:
        """Return a file's path, as `find` does, or raise a StartupError if the model lacks it."""
        if path := self.find(filename):
            return path
        raise StartupError(f"{self.name} lacks the file {filename}")

    def find(self, filename: str) -> Path | None:
        """Return a file's path, or None if the model lacks it. It is downloaded unless it is cached."""
        path = self.folder / filename
        # The folder is named after its commit, so every file comes from the same one.
        commit = self.folder.name
        if self._on_hub and try_to_load_from_cache(self.name, filename, revision=commit) is None:
            try:
                hf_hub_download(self.name, filename, revision=commit, tqdm_class=Progress)
            except OSError as error:
                if not self._is_absent(filename, error):
                    raise self._download_error(error, filename) from None
        return path if path.exists() else None

    def seems_to_have(self, filename: str) -> bool:
        """Whether the model has the file. Also false if the hub cannot be asked, which is tried only once."""
        if filename not in self._not_found:
            with suppress(StartupError):
                if self.find(filename):
                    return True
        self._not_found.add(filename)
        return False

    def read_json(self, filename: str) -> dict[str, Any]:
        """Return the JSON object in a file, or {} if there is no such file."""
        path = self.find(filename)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return content

    def _is_absent(self, filename: str, error: OSError) -> bool:
        """Whether a failed download means that the model has no such file."""
        if isinstance(error, LocalEntryNotFoundError) and is_offline_mode():
            return True
        if (status := _http_status(error)) != 403 or isinstance(error, GatedRepoError):
            return status == 404
        try:  # Some mirrors answer 403 for a missing file too, so only the model's list of files can tell.
            files = model_info(self.name, revision=self.folder.name).siblings
        except OSError:
            return False
        return bool(files) and all(file.rfilename != filename for file in files or ())

    def _download_config(self) -> Path:
        try:
            return Path(hf_hub_download(self.name, "config.json"))
        except (HFValidationError, OSError) as error:
            raise self._download_error(error, "config.json") from None

    def _download_error(self, error: Exception, filename: str) -> StartupError:
        if isinstance(error, HFValidationError):
            return StartupError(f"{self.name} is not a folder, and not the name of a model on the hub")
        if isinstance(error, GatedRepoError):
            return StartupError(f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN")
        if status := _http_status(error):
            reason = f"the hub answered {status}"
        elif isinstance(error, LocalEntryNotFoundError):
            reason = "the hub could not be reached (HF_HUB_OFFLINE=1 starts from the cache alone)"
        else:
            return StartupError(f"{filename} of {self.name} could not be downloaded: {error}")
        return StartupError(
            f"{self.name} is not a folder, and for its {filename} {reason}. "
            "Check the name; a private or gated model needs HF_TOKEN"
        )


def _digest_json(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _http_status(error: Exception) -> int | None:
    answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    return answer.response.status_code if isinstance(answer, HfHubHTTPError) else None
