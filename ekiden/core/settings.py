"""The engine's flags, as the user gave them."""

import math
import re
from dataclasses import dataclass, replace

from pydantic import ByteSize, TypeAdapter, ValidationError

from ekiden.core.errors import StartupError

DTYPES = ("auto", "bfloat16", "float16", "float32")
KV_CACHE_DTYPES = "auto", "fp8", "fp8_e4m3"  # vLLM has both names for the latter.
MAX_RANKS = 64
DRAFTERS = "auto", "none", "ngram", "mtp"  # Any other is a model.
MAX_DRAFT_TOKENS = 15


@dataclass(frozen=True)
class EngineSettings:
    """The engine's settings. None leaves the choice to the plan."""

    device: str = "auto"
    dtype: str = "auto"
    memory: str | float | None = None
    max_model_len: int | None = None
    max_requests: int | None = None
    max_step_tokens: int | None = None
    eager: bool = False
    prefix_cache: bool = True
    tp: int = 1
    max_image_tokens: int | None = None
    max_batch_images: int | None = None
    image_budgets: tuple[int, ...] = ()
    host_cache: str | int | None = None
    kv_cache_dtype: str = "auto"
    gpu_memory_utilization: float | None = None  # The share of a GPU that all its workers divide.
    max_video_tokens: int | None = None
    draft: str = "auto"
    draft_tokens: int | None = None
    tp_slices: int | None = None
    enable_expert_parallel: bool = False
    prefill_tp: int | None = None  # These two override `tp`.
    decode_tp: int | None = None

    def __post_init__(self) -> None:
        if (named := (draft := str(self.draft).strip()).lower() or "auto") in DRAFTERS:
            draft = named
        object.__setattr__(self, "draft", draft)
        if self.dtype not in DTYPES:
            raise StartupError(f"--dtype is {self.dtype!r}, and must be one of {', '.join(DTYPES)}")
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            raise StartupError(f"--kv-cache-dtype is {self.kv_cache_dtype!r}, and must be auto or fp8")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise StartupError(f"--device is {self.device!r}, and must be auto, cpu, cuda or cuda:N")
        for flag, size in ("--tp", self.tp), ("--prefill-tp", self.prefill_tp), ("--decode-tp", self.decode_tp):
            if size is not None and not 1 <= size <= MAX_RANKS:
                raise StartupError(f"{flag} is {size}, and must be at least 1 and at most {MAX_RANKS}")
        counts = "max_requests", "max_step_tokens", "max_image_tokens", "max_video_tokens", "max_batch_images"
        for name, minimum in ({"max_model_len": 2} | dict.fromkeys(counts, 1)).items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise StartupError(f"--{name.replace('_', '-')} is {value}, and must be at least {minimum}")
        if (slices := self.tp_slices) is not None and (slices % self.tp or not 1 <= slices <= MAX_RANKS):
            raise StartupError(
                f"--tp-slices is {slices}, and must be a multiple of the TP size {self.tp}, up to {MAX_RANKS}"
            )
        if self.draft_tokens is not None and self.draft_tokens not in range(1, MAX_DRAFT_TOKENS + 1):
            raise StartupError(
                f"--draft-tokens is {self.draft_tokens!r}, and must be a whole number from 1 to {MAX_DRAFT_TOKENS}. "
                "For no drafts, give --draft none"
            )
        if self.memory is not None:
            parse_memory(self.memory)
        if (share := self.gpu_memory_utilization) is not None and not 0 < share <= 1:
            raise StartupError(f"--gpu-memory-utilization is {share}, and must be a fraction such as 0.9")
        if share and self.memory is not None:
            raise StartupError("give --memory for each worker, or --gpu-memory-utilization for all, and not both")
        if self.host_cache_bytes and not self.prefix_cache:
            raise StartupError("--host-cache extends the prefix cache, and cannot go with --no-prefix-cache")

    def for_role(self, role: str) -> "EngineSettings":
        """The settings of one role's workers. Their slices default to the greater TP size, so that the roles pair."""
        sizes = {"prefill": self.prefill_tp or self.tp, "decode": self.decode_tp or self.tp}
        slices = self.tp_slices or (max(sizes.values()) if len(set(sizes.values())) > 1 else None)
        if not self.tp_slices and max(sizes.values()) % min(sizes.values()):
            raise StartupError(
                f"prefill has the TP size {sizes['prefill']} and decode {sizes['decode']}, which pair only with a "
                f"--tp-slices that both divide, such as {math.lcm(*sizes.values())}"
            )
        return replace(self, tp=sizes.get(role, 1), tp_slices=slices, prefill_tp=None, decode_tp=None)

    @property
    def memory_flag(self) -> str:
        """The flag that sets the workers' memory."""
        return "--gpu-memory-utilization" if self.gpu_memory_utilization else "--memory"

    @property
    def host_cache_bytes(self) -> int:
        if re.fullmatch(r"[0.]+ ?([KMGT]I?)?B?|", text := str(self.host_cache or "").strip(), re.IGNORECASE):
            return 0
        if not (size := _parse_size(text)):
            raise StartupError(f"--host-cache is {text!r}, and must be a size of at least 1MiB, such as 64GiB, or 0")
        return size


def parse_memory(memory: str | float) -> int | float:
    """Parse `--memory` into bytes as an int, or a fraction of the device as a float."""
    text = str(memory).strip()
    if re.fullmatch(r"0?\.\d*[1-9]\d*|1(\.0*)?", text):
        return float(text)
    if not (size := _parse_size(text)):
        raise StartupError(f"--memory is {text!r}, and must be a size such as 2GiB or a fraction such as 0.9")
    return size


def _parse_size(text: str) -> int | None:
    # Kubernetes writes 2Gi. pydantic would read the Gb of a hurried typist as gigabits.
    unit = re.sub(r"([KMGT]I?)B?$", r"\1B", text.upper())
    try:
        size = int(TypeAdapter(ByteSize).validate_python(unit))
    except ValidationError:
        return None
    # Less than a mebibyte is a number whose unit was forgotten.
    return size if size >= 2**20 and re.fullmatch(r"[\d.]+ ?([KMGT]I?)?B?", unit) else None


def parse_budgets(text: str) -> tuple[int, ...]:
    counts = text.replace(",", " ").split()
    if len(counts) > 64 or not all(re.fullmatch(r"[1-9]\d{0,5}", count, re.ASCII) for count in counts):
        raise StartupError(f"--image-budgets is {text!r}, and must be at most 64 counts of tokens, such as 256,1024")
    return tuple(map(int, counts))


def format_size(size: float) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if abs(size) >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} B"
