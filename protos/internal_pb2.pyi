from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Trace(_message.Message):
    __slots__ = ("request_id", "traceparent", "tracestate")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    traceparent: str
    tracestate: str
    def __init__(self, request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("id", "role", "host", "pid", "device", "transport", "fingerprint", "max_model_len", "vocab_size", "weights_bytes", "reserve_bytes", "pool_bytes", "running", "waiting", "blocks", "counts", "local_prefills", "links", "handoff_seconds", "embedding_pool_bytes", "graph_budgets", "graph_hit_rate", "queued_tokens", "read_seconds", "tp", "slots", "draining", "reserved", "window_blocks", "host_blocks", "host_cache_bytes", "address", "shared_device", "block_bytes", "embedding_fingerprint", "draft", "prefix_cache")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class BlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LocalPrefillsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SlotsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class WindowBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class HostBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class EmbeddingFingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_PREFILLS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    GRAPH_BUDGETS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    READ_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TP_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SHARED_DEVICE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    host: str
    pid: int
    device: str
    transport: str
    fingerprint: _containers.ScalarMap[str, str]
    max_model_len: int
    vocab_size: int
    weights_bytes: int
    reserve_bytes: int
    pool_bytes: int
    running: int
    waiting: int
    blocks: _containers.ScalarMap[str, int]
    counts: _containers.ScalarMap[str, int]
    local_prefills: _containers.ScalarMap[str, int]
    links: _containers.RepeatedCompositeFieldContainer[Link]
    handoff_seconds: float
    embedding_pool_bytes: int
    graph_budgets: _containers.RepeatedScalarFieldContainer[int]
    graph_hit_rate: float
    queued_tokens: int
    read_seconds: float
    tp: int
    slots: _containers.ScalarMap[str, int]
    draining: bool
    reserved: bool
    window_blocks: _containers.ScalarMap[str, int]
    host_blocks: _containers.ScalarMap[str, int]
    host_cache_bytes: int
    address: str
    shared_device: str
    block_bytes: int
    embedding_fingerprint: _containers.ScalarMap[str, str]
    draft: str
    prefix_cache: bool
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., transport: _Optional[str] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., max_model_len: _Optional[int] = ..., vocab_size: _Optional[int] = ..., weights_bytes: _Optional[int] = ..., reserve_bytes: _Optional[int] = ..., pool_bytes: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., blocks: _Optional[_Mapping[str, int]] = ..., counts: _Optional[_Mapping[str, int]] = ..., local_prefills: _Optional[_Mapping[str, int]] = ..., links: _Optional[_Iterable[_Union[Link, _Mapping]]] = ..., handoff_seconds: _Optional[float] = ..., embedding_pool_bytes: _Optional[int] = ..., graph_budgets: _Optional[_Iterable[int]] = ..., graph_hit_rate: _Optional[float] = ..., queued_tokens: _Optional[int] = ..., read_seconds: _Optional[float] = ..., tp: _Optional[int] = ..., slots: _Optional[_Mapping[str, int]] = ..., draining: _Optional[bool] = ..., reserved: _Optional[bool] = ..., window_blocks: _Optional[_Mapping[str, int]] = ..., host_blocks: _Optional[_Mapping[str, int]] = ..., host_cache_bytes: _Optional[int] = ..., address: _Optional[str] = ..., shared_device: _Optional[str] = ..., block_bytes: _Optional[int] = ..., embedding_fingerprint: _Optional[_Mapping[str, str]] = ..., draft: _Optional[str] = ..., prefix_cache: _Optional[bool] = ...) -> None: ...

class WorkerNews(_message.Message):
    __slots__ = ("status", "load", "stored", "evicted", "pace")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    status: WorkerStatus
    load: int
    stored: _containers.RepeatedScalarFieldContainer[int]
    evicted: _containers.RepeatedScalarFieldContainer[int]
    pace: Pace
    def __init__(self, status: _Optional[_Union[WorkerStatus, _Mapping]] = ..., load: _Optional[int] = ..., stored: _Optional[_Iterable[int]] = ..., evicted: _Optional[_Iterable[int]] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ...) -> None: ...

class Pace(_message.Message):
    __slots__ = ("step_seconds", "token_seconds", "sequences", "prompt_tokens")
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    step_seconds: float
    token_seconds: float
    sequences: int
    prompt_tokens: int
    def __init__(self, step_seconds: _Optional[float] = ..., token_seconds: _Optional[float] = ..., sequences: _Optional[int] = ..., prompt_tokens: _Optional[int] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("id", "address", "tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: str
    address: str
    tokens: int
    def __init__(self, id: _Optional[str] = ..., address: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("keys", "top_scores")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TOP_SCORES_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    top_scores: int
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., top_scores: _Optional[int] = ...) -> None: ...

class Matched(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("peer", "bytes_per_second", "refusal", "mapped", "recent")
    PEER_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MAPPED_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    peer: str
    bytes_per_second: float
    refusal: str
    mapped: bool
    recent: bool
    def __init__(self, peer: _Optional[str] = ..., bytes_per_second: _Optional[float] = ..., refusal: _Optional[str] = ..., mapped: _Optional[bool] = ..., recent: _Optional[bool] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_tokens", "seed", "choice", "min_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "stop_token_ids", "logprobs", "prompt_logprobs", "logit_bias", "grammar", "bans")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    BANS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    seed: int
    choice: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: int
    prompt_logprobs: int
    logit_bias: _containers.ScalarMap[int, float]
    grammar: str
    bans: Bans
    def __init__(self, max_tokens: _Optional[int] = ..., seed: _Optional[int] = ..., choice: _Optional[int] = ..., min_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., grammar: _Optional[str] = ..., bans: _Optional[_Union[Bans, _Mapping]] = ...) -> None: ...

class Bans(_message.Message):
    __slots__ = ("bitmask", "bad_words")
    class Word(_message.Message):
        __slots__ = ("tokens",)
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        tokens: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...
    BITMASK_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    bitmask: str
    bad_words: _containers.RepeatedCompositeFieldContainer[Bans.Word]
    def __init__(self, bitmask: _Optional[str] = ..., bad_words: _Optional[_Iterable[_Union[Bans.Word, _Mapping]]] = ...) -> None: ...

class SupplyMessage(_message.Message):
    __slots__ = ("images", "priority", "trace", "image", "want", "file", "continues")
    class Detail(_message.Message):
        __slots__ = ("min_pixels", "max_pixels", "longest_edge", "fps", "num_frames", "max_frames", "max_soft_tokens")
        MIN_PIXELS_FIELD_NUMBER: _ClassVar[int]
        MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
        LONGEST_EDGE_FIELD_NUMBER: _ClassVar[int]
        FPS_FIELD_NUMBER: _ClassVar[int]
        NUM_FRAMES_FIELD_NUMBER: _ClassVar[int]
        MAX_FRAMES_FIELD_NUMBER: _ClassVar[int]
        MAX_SOFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
        min_pixels: int
        max_pixels: int
        longest_edge: int
        fps: float
        num_frames: int
        max_frames: int
        max_soft_tokens: int
        def __init__(self, min_pixels: _Optional[int] = ..., max_pixels: _Optional[int] = ..., longest_edge: _Optional[int] = ..., fps: _Optional[float] = ..., num_frames: _Optional[int] = ..., max_frames: _Optional[int] = ..., max_soft_tokens: _Optional[int] = ...) -> None: ...
    class Image(_message.Message):
        __slots__ = ("key", "width", "height", "decoding_bytes", "detail", "frames", "fps")
        KEY_FIELD_NUMBER: _ClassVar[int]
        WIDTH_FIELD_NUMBER: _ClassVar[int]
        HEIGHT_FIELD_NUMBER: _ClassVar[int]
        DECODING_BYTES_FIELD_NUMBER: _ClassVar[int]
        DETAIL_FIELD_NUMBER: _ClassVar[int]
        FRAMES_FIELD_NUMBER: _ClassVar[int]
        FPS_FIELD_NUMBER: _ClassVar[int]
        key: bytes
        width: int
        height: int
        decoding_bytes: int
        detail: SupplyMessage.Detail
        frames: int
        fps: float
        def __init__(self, key: _Optional[bytes] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., decoding_bytes: _Optional[int] = ..., detail: _Optional[_Union[SupplyMessage.Detail, _Mapping]] = ..., frames: _Optional[int] = ..., fps: _Optional[float] = ...) -> None: ...
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    WANT_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    images: _containers.RepeatedCompositeFieldContainer[SupplyMessage.Image]
    priority: int
    trace: Trace
    image: int
    want: bool
    file: bytes
    continues: bool
    def __init__(self, images: _Optional[_Iterable[_Union[SupplyMessage.Image, _Mapping]]] = ..., priority: _Optional[int] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., image: _Optional[int] = ..., want: _Optional[bool] = ..., file: _Optional[bytes] = ..., continues: _Optional[bool] = ...) -> None: ...

class SupplyEvent(_message.Message):
    __slots__ = ("layouts", "image", "send", "ready", "refusal", "failed", "queue_seconds")
    class Layout(_message.Message):
        __slots__ = ("digest", "text", "rows", "columns", "times", "replaces", "repeats")
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        TIMES_FIELD_NUMBER: _ClassVar[int]
        REPLACES_FIELD_NUMBER: _ClassVar[int]
        REPEATS_FIELD_NUMBER: _ClassVar[int]
        digest: bytes
        text: str
        rows: int
        columns: int
        times: _containers.RepeatedScalarFieldContainer[int]
        replaces: str
        repeats: str
        def __init__(self, digest: _Optional[bytes] = ..., text: _Optional[str] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., times: _Optional[_Iterable[int]] = ..., replaces: _Optional[str] = ..., repeats: _Optional[str] = ...) -> None: ...
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    SEND_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    layouts: _containers.RepeatedCompositeFieldContainer[SupplyEvent.Layout]
    image: int
    send: bool
    ready: bool
    refusal: str
    failed: bool
    queue_seconds: float
    def __init__(self, layouts: _Optional[_Iterable[_Union[SupplyEvent.Layout, _Mapping]]] = ..., image: _Optional[int] = ..., send: _Optional[bool] = ..., ready: _Optional[bool] = ..., refusal: _Optional[str] = ..., failed: _Optional[bool] = ..., queue_seconds: _Optional[float] = ...) -> None: ...

class PromptImage(_message.Message):
    __slots__ = ("digest", "starts", "rows", "columns", "encoder", "encoder_address", "times")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    ENCODER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    starts: _containers.RepeatedScalarFieldContainer[int]
    rows: int
    columns: int
    encoder: str
    encoder_address: str
    times: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digest: _Optional[bytes] = ..., starts: _Optional[_Iterable[int]] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., encoder: _Optional[str] = ..., encoder_address: _Optional[str] = ..., times: _Optional[_Iterable[int]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("id", "tokens", "prompt_length", "sampling", "cache_salt", "age_seconds", "prefill", "sibling", "images", "priority", "local_reason", "replaces", "trace", "prefill_address", "local_tokens", "must_hand_off", "holder")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    SIBLING_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    LOCAL_REASON_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MUST_HAND_OFF_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    id: int
    tokens: bytes
    prompt_length: int
    sampling: Sampling
    cache_salt: str
    age_seconds: float
    prefill: str
    sibling: int
    images: _containers.RepeatedCompositeFieldContainer[PromptImage]
    priority: int
    local_reason: str
    replaces: bool
    trace: Trace
    prefill_address: str
    local_tokens: float
    must_hand_off: bool
    holder: Holder
    def __init__(self, id: _Optional[int] = ..., tokens: _Optional[bytes] = ..., prompt_length: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., cache_salt: _Optional[str] = ..., age_seconds: _Optional[float] = ..., prefill: _Optional[str] = ..., sibling: _Optional[int] = ..., images: _Optional[_Iterable[_Union[PromptImage, _Mapping]]] = ..., priority: _Optional[int] = ..., local_reason: _Optional[str] = ..., replaces: _Optional[bool] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., prefill_address: _Optional[str] = ..., local_tokens: _Optional[float] = ..., must_hand_off: _Optional[bool] = ..., holder: _Optional[_Union[Holder, _Mapping]] = ...) -> None: ...

class Commands(_message.Message):
    __slots__ = ("submits", "cancels", "acknowledged")
    SUBMITS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    submits: _containers.RepeatedCompositeFieldContainer[Submit]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    acknowledged: bool
    def __init__(self, submits: _Optional[_Iterable[_Union[Submit, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ..., acknowledged: _Optional[bool] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("starts", "ids", "tokens", "logprobs", "ends")
    class Start(_message.Message):
        __slots__ = ("id", "cached_tokens", "prefill_seconds", "transfer_seconds", "prompt_logprobs", "prefill_queue_seconds")
        ID_FIELD_NUMBER: _ClassVar[int]
        CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
        TRANSFER_SECONDS_FIELD_NUMBER: _ClassVar[int]
        PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
        PREFILL_QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        id: int
        cached_tokens: int
        prefill_seconds: float
        transfer_seconds: float
        prompt_logprobs: _containers.RepeatedScalarFieldContainer[bytes]
        prefill_queue_seconds: float
        def __init__(self, id: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., prefill_seconds: _Optional[float] = ..., transfer_seconds: _Optional[float] = ..., prompt_logprobs: _Optional[_Iterable[bytes]] = ..., prefill_queue_seconds: _Optional[float] = ...) -> None: ...
    class Logprobs(_message.Message):
        __slots__ = ("logprob", "top_ids", "top_logprobs")
        LOGPROB_FIELD_NUMBER: _ClassVar[int]
        TOP_IDS_FIELD_NUMBER: _ClassVar[int]
        TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
        logprob: float
        top_ids: _containers.RepeatedScalarFieldContainer[int]
        top_logprobs: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...
    class End(_message.Message):
        __slots__ = ("id", "reason")
        ID_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        id: int
        reason: str
        def __init__(self, id: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...
    class LogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    STARTS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedCompositeFieldContainer[Outputs.Start]
    ids: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.ScalarMap[int, bytes]
    ends: _containers.RepeatedCompositeFieldContainer[Outputs.End]
    def __init__(self, starts: _Optional[_Iterable[_Union[Outputs.Start, _Mapping]]] = ..., ids: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Mapping[int, bytes]] = ..., ends: _Optional[_Iterable[_Union[Outputs.End, _Mapping]]] = ...) -> None: ...

class PeerInfo(_message.Message):
    __slots__ = ("id", "fingerprint", "pools")
    class Pool(_message.Message):
        __slots__ = ("agent", "nixl_metadata", "addresses", "device_index", "host", "host_cache_addresses", "block_bytes", "drafter")
        AGENT_FIELD_NUMBER: _ClassVar[int]
        NIXL_METADATA_FIELD_NUMBER: _ClassVar[int]
        ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        DEVICE_INDEX_FIELD_NUMBER: _ClassVar[int]
        HOST_FIELD_NUMBER: _ClassVar[int]
        HOST_CACHE_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
        DRAFTER_FIELD_NUMBER: _ClassVar[int]
        agent: str
        nixl_metadata: str
        addresses: _containers.RepeatedScalarFieldContainer[int]
        device_index: int
        host: str
        host_cache_addresses: _containers.RepeatedScalarFieldContainer[int]
        block_bytes: _containers.RepeatedScalarFieldContainer[int]
        drafter: str
        def __init__(self, agent: _Optional[str] = ..., nixl_metadata: _Optional[str] = ..., addresses: _Optional[_Iterable[int]] = ..., device_index: _Optional[int] = ..., host: _Optional[str] = ..., host_cache_addresses: _Optional[_Iterable[int]] = ..., block_bytes: _Optional[_Iterable[int]] = ..., drafter: _Optional[str] = ...) -> None: ...
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    id: str
    fingerprint: _containers.ScalarMap[str, str]
    pools: _containers.RepeatedCompositeFieldContainer[PeerInfo.Pool]
    def __init__(self, id: _Optional[str] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., pools: _Optional[_Iterable[_Union[PeerInfo.Pool, _Mapping]]] = ...) -> None: ...

class LeaseMessage(_message.Message):
    __slots__ = ("open", "release")
    class Prompt(_message.Message):
        __slots__ = ("tokens", "cache_salt", "age_seconds", "images", "priority", "holder", "top_scores")
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
        AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
        IMAGES_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_FIELD_NUMBER: _ClassVar[int]
        HOLDER_FIELD_NUMBER: _ClassVar[int]
        TOP_SCORES_FIELD_NUMBER: _ClassVar[int]
        tokens: _containers.RepeatedScalarFieldContainer[int]
        cache_salt: str
        age_seconds: float
        images: _containers.RepeatedCompositeFieldContainer[PromptImage]
        priority: int
        holder: Holder
        top_scores: int
        def __init__(self, tokens: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., age_seconds: _Optional[float] = ..., images: _Optional[_Iterable[_Union[PromptImage, _Mapping]]] = ..., priority: _Optional[int] = ..., holder: _Optional[_Union[Holder, _Mapping]] = ..., top_scores: _Optional[int] = ...) -> None: ...
    class Cached(_message.Message):
        __slots__ = ("groups", "scored")
        GROUPS_FIELD_NUMBER: _ClassVar[int]
        SCORED_FIELD_NUMBER: _ClassVar[int]
        groups: _containers.RepeatedCompositeFieldContainer[Keys]
        scored: Prefix
        def __init__(self, groups: _Optional[_Iterable[_Union[Keys, _Mapping]]] = ..., scored: _Optional[_Union[Prefix, _Mapping]] = ...) -> None: ...
    class Open(_message.Message):
        __slots__ = ("lender", "first_blocks", "blocks", "prompt", "image", "cached", "trace")
        LENDER_FIELD_NUMBER: _ClassVar[int]
        FIRST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        PROMPT_FIELD_NUMBER: _ClassVar[int]
        IMAGE_FIELD_NUMBER: _ClassVar[int]
        CACHED_FIELD_NUMBER: _ClassVar[int]
        TRACE_FIELD_NUMBER: _ClassVar[int]
        lender: str
        first_blocks: _containers.RepeatedScalarFieldContainer[int]
        blocks: int
        prompt: LeaseMessage.Prompt
        image: bytes
        cached: LeaseMessage.Cached
        trace: Trace
        def __init__(self, lender: _Optional[str] = ..., first_blocks: _Optional[_Iterable[int]] = ..., blocks: _Optional[int] = ..., prompt: _Optional[_Union[LeaseMessage.Prompt, _Mapping]] = ..., image: _Optional[bytes] = ..., cached: _Optional[_Union[LeaseMessage.Cached, _Mapping]] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ...) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    open: LeaseMessage.Open
    release: bool
    def __init__(self, open: _Optional[_Union[LeaseMessage.Open, _Mapping]] = ..., release: _Optional[bool] = ...) -> None: ...

class LeaseEvent(_message.Message):
    __slots__ = ("blocks", "group", "on_host", "scores", "confirmation")
    class Confirmation(_message.Message):
        __slots__ = ("cached_tokens", "seconds_since_computed", "computing_seconds")
        CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        SECONDS_SINCE_COMPUTED_FIELD_NUMBER: _ClassVar[int]
        COMPUTING_SECONDS_FIELD_NUMBER: _ClassVar[int]
        cached_tokens: int
        seconds_since_computed: float
        computing_seconds: float
        def __init__(self, cached_tokens: _Optional[int] = ..., seconds_since_computed: _Optional[float] = ..., computing_seconds: _Optional[float] = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    ON_HOST_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    group: int
    on_host: bool
    scores: _containers.RepeatedScalarFieldContainer[bytes]
    confirmation: LeaseEvent.Confirmation
    def __init__(self, blocks: _Optional[_Iterable[int]] = ..., group: _Optional[int] = ..., on_host: _Optional[bool] = ..., scores: _Optional[_Iterable[bytes]] = ..., confirmation: _Optional[_Union[LeaseEvent.Confirmation, _Mapping]] = ...) -> None: ...
