"""A model's files, from a folder or the Hugging Face hub. Only what is asked for is downloaded."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ekiden.core.errors import StartupError
from ekiden.core.generation_config import read_sampling_defaults
from ekiden.core.hub import HubRepo

TOKENIZER_FILES = (
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)  # fmt: skip
TIKTOKEN_FILE = "tiktoken.model"  # Kimi has it in place of a tokenizer.json.
_VISION_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def is_on_hub(name: str) -> bool:
    return not Path(name).expanduser().is_dir()


class Checkpoint:
    """A model's config and files. From the hub, each file is downloaded when it is first needed.

    `chat_template` is the source of a template that replaces the checkpoint's own.
    """

    def __init__(
        self, name: str, download_weights: bool = True, revision: str | None = None, chat_template: str | None = None
    ) -> None:
        self.name, self.downloads_weights, self.chat_template = name, download_weights, chat_template
        self._not_found: set[str] = set()
        self._hub = HubRepo(name, revision or None) if is_on_hub(name) else None
        if revision and not self._hub:
            raise StartupError(f"--revision is for a model on the hub, and {name} is a folder")
        self.folder = self._hub.folder if self._hub else Path(name).expanduser()
        self.commit = self._hub.commit if self._hub else ""
        self.config = self.read_json("config.json")
        if not self.config:
            raise StartupError(f"{name} has no config.json, so it is not a Hugging Face model folder")
        if not isinstance(self.config.get("text_config") or {}, dict):
            raise StartupError(f"the config.json of {name} is not valid: text_config must be an object")

    def on_disk(self) -> "Checkpoint":
        """Return the files that are here by now, as a checkpoint that never asks the hub."""
        return Checkpoint(str(self.folder.absolute()), chat_template=self.chat_template)

    @property
    def config_digest(self) -> str:
        """A hash of config.json. It tells apart models that share a Redis, without reading their weights."""
        return _digest_json(self.config)

    @property
    def has_vision(self) -> bool:
        """Whether it is served with images. Kimi's and Gemma 4's 12B are not."""
        is_left_out = self.config.get("model_type") in ("kimi_k25", "kimi_k3", "gemma4_unified")
        return self.config.get("vision_config") is not None and not is_left_out

    @property
    def has_video(self) -> bool:
        is_qwen = str(self.config.get("model_type")).startswith("qwen")
        return self.has_vision and is_qwen and isinstance(self.config.get("video_token_id"), int)

    @property
    def video_settings(self) -> dict[str, Any]:
        """The video processor's config. As in transformers, the image processor's file stands in for a missing one."""
        if not self.has_video:
            return {}
        nested = self.read_json("processor_config.json").get("video_processor")
        return nested or self.read_json("video_preprocessor_config.json") or self.read_json("preprocessor_config.json")

    @property
    def video_settings_digest(self) -> str:
        return _digest_json(self.video_settings)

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
        if not (self.downloads_weights or any(self.folder.glob("*.safetensors"))):
            return []
        if not self.downloads_weights:
            return [path for name in self._weight_names() if (path := self.folder / name).exists()]
        if self._hub and not self._has_weights():
            # These go first, so that a cache with all the weights has all else too.
            small = "generation_config.json", "tokenizer.json", *TOKENIZER_FILES, *_VISION_FILES * self.has_vision
            self._hub.fetch_all([name for name in small if not self._hub.is_settled(name)], "the tokenizer")
            if not self.find("tokenizer.json"):
                self.find(TIKTOKEN_FILE)
            if named := self.config.get("transformers_weights"):
                self.find(named)
            elif not self.find(_SINGLE):
                self.find(_INDEX)
            self._hub.fetch_all([name for name in self._weight_names() if not self._hub.is_settled(name)], "shards")
        if not (names := self._weight_names()) and required:
            raise StartupError(f"{self.name} has no model.safetensors or index of shards; only safetensors are loaded")
        return [self.require(name) for name in names]

    def require(self, filename: str) -> Path:
        """Return a file's path, as `find` does, or raise a StartupError if the model lacks it."""
        if path := self.find(filename):
            return path
        raise StartupError(f"{self.name} lacks the file {filename}")

    def find(self, filename: str) -> Path | None:
        """Return a file's path, or None if the model lacks it. It is downloaded unless it is cached."""
        path, hub = self.folder / filename, self._hub
        if hub and not hub.is_settled(filename) and not (self._is_whole() and hub.is_away):
            hub.fetch(filename)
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

    def _weight_names(self) -> list[str]:
        """Name the safetensors files, as far as the files on disk tell."""
        named = self.config.get("transformers_weights") or ""  # The config may name either file.
        if named.endswith(".safetensors"):
            return [named]
        if not named and (self.folder / _SINGLE).exists():
            return [_SINGLE]
        index = self.read_json(named or _INDEX) if (self.folder / (named or _INDEX)).exists() else {}
        return sorted(set(index.get("weight_map", {}).values()))

    def _has_weights(self) -> bool:
        names = self._weight_names()
        return bool(names) and all((self.folder / name).exists() for name in names)

    def _is_whole(self) -> bool:
        """Whether the cache seems to hold the whole model, so that a start need not wait for the hub."""
        return any((self.folder / name).exists() for name in ("tokenizer.json", TIKTOKEN_FILE)) and self._has_weights()


def _digest_json(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
