from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoReply(_message.Message):
    __slots__ = ("vocab_size", "max_positions", "eos_token_ids", "drafter", "draft_depth", "default_prefill_tokens", "device", "dtype", "kernels", "rank", "ranks", "fingerprint", "version", "stages", "adapters", "quantization", "state_dtype", "hidden_size", "largest_embedding", "adapter_slots", "max_adapter_rank")
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    DRAFT_DEPTH_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    STATE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    LARGEST_EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTER_RANK_FIELD_NUMBER: _ClassVar[int]
    vocab_size: int
    max_positions: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    drafter: str
    draft_depth: int
    default_prefill_tokens: int
    device: str
    dtype: str
    kernels: str
    rank: int
    ranks: int
    fingerprint: str
    version: str
    stages: int
    adapters: _containers.RepeatedScalarFieldContainer[str]
    quantization: str
    state_dtype: str
    hidden_size: int
    largest_embedding: float
    adapter_slots: int
    max_adapter_rank: int
    def __init__(self, vocab_size: _Optional[int] = ..., max_positions: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., drafter: _Optional[str] = ..., draft_depth: _Optional[int] = ..., default_prefill_tokens: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., kernels: _Optional[str] = ..., rank: _Optional[int] = ..., ranks: _Optional[int] = ..., fingerprint: _Optional[str] = ..., version: _Optional[str] = ..., stages: _Optional[int] = ..., adapters: _Optional[_Iterable[str]] = ..., quantization: _Optional[str] = ..., state_dtype: _Optional[str] = ..., hidden_size: _Optional[int] = ..., largest_embedding: _Optional[float] = ..., adapter_slots: _Optional[int] = ..., max_adapter_rank: _Optional[int] = ...) -> None: ...

class WarmupRequest(_message.Message):
    __slots__ = ("max_prefill_tokens", "max_total_tokens", "max_draft_size", "max_slots", "exact_slots", "cache_tokens", "exact_total_tokens", "draft_branches", "memory_left", "no_graphs", "prefix_cache", "checkpoints", "session")
    MAX_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFT_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_SLOTS_FIELD_NUMBER: _ClassVar[int]
    EXACT_SLOTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXACT_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_BRANCHES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LEFT_FIELD_NUMBER: _ClassVar[int]
    NO_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    max_prefill_tokens: int
    max_total_tokens: int
    max_draft_size: int
    max_slots: int
    exact_slots: bool
    cache_tokens: int
    exact_total_tokens: bool
    draft_branches: int
    memory_left: float
    no_graphs: bool
    prefix_cache: bool
    checkpoints: int
    session: str
    def __init__(self, max_prefill_tokens: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., max_draft_size: _Optional[int] = ..., max_slots: _Optional[int] = ..., exact_slots: bool = ..., cache_tokens: _Optional[int] = ..., exact_total_tokens: bool = ..., draft_branches: _Optional[int] = ..., memory_left: _Optional[float] = ..., no_graphs: bool = ..., prefix_cache: bool = ..., checkpoints: _Optional[int] = ..., session: _Optional[str] = ...) -> None: ...

class WarmupReply(_message.Message):
    __slots__ = ("slots", "pages", "page_size", "window", "window_pages", "prefix_cache", "checkpoints", "lookahead")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    WINDOW_PAGES_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    LOOKAHEAD_FIELD_NUMBER: _ClassVar[int]
    slots: int
    pages: int
    page_size: int
    window: int
    window_pages: int
    prefix_cache: bool
    checkpoints: int
    lookahead: int
    def __init__(self, slots: _Optional[int] = ..., pages: _Optional[int] = ..., page_size: _Optional[int] = ..., window: _Optional[int] = ..., window_pages: _Optional[int] = ..., prefix_cache: bool = ..., checkpoints: _Optional[int] = ..., lookahead: _Optional[int] = ...) -> None: ...

class HealthRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HealthReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AdapterPart(_message.Message):
    __slots__ = ("number", "slot", "name", "origin", "file", "data")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    number: int
    slot: int
    name: str
    origin: str
    file: str
    data: bytes
    def __init__(self, number: _Optional[int] = ..., slot: _Optional[int] = ..., name: _Optional[str] = ..., origin: _Optional[str] = ..., file: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class LoadAdapterReply(_message.Message):
    __slots__ = ("refusal",)
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    def __init__(self, refusal: _Optional[str] = ...) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ("number",)
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    number: int
    def __init__(self, number: _Optional[int] = ...) -> None: ...

class UnloadAdapterReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("number", "verdicts", "saves", "released_slots", "admissions", "copies", "rows", "continuation")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    RELEASED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_FIELD_NUMBER: _ClassVar[int]
    number: int
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    saves: _containers.RepeatedCompositeFieldContainer[Save]
    released_slots: _containers.RepeatedScalarFieldContainer[int]
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    copies: _containers.RepeatedCompositeFieldContainer[PageCopy]
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    continuation: Continuation
    def __init__(self, number: _Optional[int] = ..., verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ..., saves: _Optional[_Iterable[_Union[Save, _Mapping]]] = ..., released_slots: _Optional[_Iterable[int]] = ..., admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[PageCopy, _Mapping]]] = ..., rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., continuation: _Optional[_Union[Continuation, _Mapping]] = ...) -> None: ...

class Continuation(_message.Message):
    __slots__ = ("trust", "tokens", "chances")
    TRUST_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHANCES_FIELD_NUMBER: _ClassVar[int]
    trust: float
    tokens: bytes
    chances: bytes
    def __init__(self, trust: _Optional[float] = ..., tokens: _Optional[bytes] = ..., chances: _Optional[bytes] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("step", "slots", "nodes", "tokens")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    step: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    nodes: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ..., nodes: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("slot", "checkpoint", "length")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    slot: int
    checkpoint: int
    length: int
    def __init__(self, slot: _Optional[int] = ..., checkpoint: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class PageCopy(_message.Message):
    __slots__ = ("source", "target", "window")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    source: int
    target: int
    window: bool
    def __init__(self, source: _Optional[int] = ..., target: _Optional[int] = ..., window: bool = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("slot", "temperature", "top_k", "top_p", "seed", "scoring", "shaping", "start", "checkpoint", "adapter")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    SHAPING_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    slot: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    scoring: Scoring
    shaping: Shaping
    start: int
    checkpoint: int
    adapter: int
    def __init__(self, slot: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., scoring: _Optional[_Union[Scoring, _Mapping]] = ..., shaping: _Optional[_Union[Shaping, _Mapping]] = ..., start: _Optional[int] = ..., checkpoint: _Optional[int] = ..., adapter: _Optional[int] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("top", "as_sampled", "tokens")
    TOP_FIELD_NUMBER: _ClassVar[int]
    AS_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    top: int
    as_sampled: bool
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, top: _Optional[int] = ..., as_sampled: bool = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Shaping(_message.Message):
    __slots__ = ("bias", "repetition_penalty", "frequency_penalty", "presence_penalty", "min_p", "typical_p", "prompt", "output")
    class BiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    BIAS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    bias: _containers.ScalarMap[int, float]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    min_p: float
    typical_p: float
    prompt: _containers.RepeatedScalarFieldContainer[int]
    output: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, bias: _Optional[_Mapping[int, float]] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., prompt: _Optional[_Iterable[int]] = ..., output: _Optional[_Iterable[int]] = ...) -> None: ...

class Restriction(_message.Message):
    __slots__ = ("allowed", "banned")
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    BANNED_FIELD_NUMBER: _ClassVar[int]
    allowed: bytes
    banned: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, allowed: _Optional[bytes] = ..., banned: _Optional[_Iterable[int]] = ...) -> None: ...

class Draft(_message.Message):
    __slots__ = ("tokens", "parents", "chances")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    CHANCES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    parents: _containers.RepeatedScalarFieldContainer[int]
    chances: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., parents: _Optional[_Iterable[int]] = ..., chances: _Optional[_Iterable[float]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("tokens", "next_token", "scoring", "embeddings")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    next_token: int
    scoring: Scoring
    embeddings: bytes
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., next_token: _Optional[int] = ..., scoring: _Optional[_Union[Scoring, _Mapping]] = ..., embeddings: _Optional[bytes] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("slot", "chunk", "draft", "own_draft", "continues", "new_pages", "first_page", "new_window_pages", "first_window_page", "next_draft_depth", "restrictions", "budget", "confirmed", "wants_next_draft")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    OWN_DRAFT_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    NEW_PAGES_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    NEW_WINDOW_PAGES_FIELD_NUMBER: _ClassVar[int]
    FIRST_WINDOW_PAGE_FIELD_NUMBER: _ClassVar[int]
    NEXT_DRAFT_DEPTH_FIELD_NUMBER: _ClassVar[int]
    RESTRICTIONS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    WANTS_NEXT_DRAFT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    chunk: Chunk
    draft: Draft
    own_draft: int
    continues: bool
    new_pages: _containers.RepeatedScalarFieldContainer[int]
    first_page: int
    new_window_pages: _containers.RepeatedScalarFieldContainer[int]
    first_window_page: int
    next_draft_depth: int
    restrictions: _containers.RepeatedCompositeFieldContainer[Restriction]
    budget: int
    confirmed: int
    wants_next_draft: bool
    def __init__(self, slot: _Optional[int] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., draft: _Optional[_Union[Draft, _Mapping]] = ..., own_draft: _Optional[int] = ..., continues: bool = ..., new_pages: _Optional[_Iterable[int]] = ..., first_page: _Optional[int] = ..., new_window_pages: _Optional[_Iterable[int]] = ..., first_window_page: _Optional[int] = ..., next_draft_depth: _Optional[int] = ..., restrictions: _Optional[_Iterable[_Union[Restriction, _Mapping]]] = ..., budget: _Optional[int] = ..., confirmed: _Optional[int] = ..., wants_next_draft: bool = ...) -> None: ...

class StepReply(_message.Message):
    __slots__ = ("number", "rows")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    number: int
    rows: _containers.RepeatedCompositeFieldContainer[RowResult]
    def __init__(self, number: _Optional[int] = ..., rows: _Optional[_Iterable[_Union[RowResult, _Mapping]]] = ...) -> None: ...

class RowResult(_message.Message):
    __slots__ = ("sampled", "next_draft", "output_logprobs", "prompt_logprobs", "verified", "start")
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    NEXT_DRAFT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    sampled: _containers.RepeatedScalarFieldContainer[int]
    next_draft: Draft
    output_logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    verified: Draft
    start: int
    def __init__(self, sampled: _Optional[_Iterable[int]] = ..., next_draft: _Optional[_Union[Draft, _Mapping]] = ..., output_logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., verified: _Optional[_Union[Draft, _Mapping]] = ..., start: _Optional[int] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("chosen", "top_tokens", "top_logprobs", "rank", "top_ranks")
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_RANKS_FIELD_NUMBER: _ClassVar[int]
    chosen: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    rank: int
    top_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, chosen: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., rank: _Optional[int] = ..., top_ranks: _Optional[_Iterable[int]] = ...) -> None: ...
