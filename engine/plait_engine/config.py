"""Every setting of an engine. Each is a flag of `plait serve`, an environment variable, and an argument of `LLM`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from plait_server.settings import Backend, Device, Dtype, KvDtype, Scheme, StateDtype

MAX_DRAFT_SIZE = 16
LARGEST_COUNT = 2**30  # the shards keep counts in 32 bits

# Values of --quantize that only name a checkpoint's own format, and the quant_methods that each stands for.
NAMED_METHODS = {
    "compressed-tensors": ("compressed-tensors",),
    **dict.fromkeys(["awq", "awq_marlin"], ("awq",)),
    **dict.fromkeys(["gptq", "gptq_marlin"], ("gptq",)),
    "marlin": ("awq", "gptq"),
    **dict.fromkeys(["modelopt", "modelopt_fp4"], ("modelopt",)),
    "mxfp4": ("compressed-tensors", "modelopt"),
}
# What each value of --quantize rounds to.
SCHEMES: dict[str | None, Scheme | None] = {
    None: None,
    "int8": "int8",
    "fp8": "fp8",
    "int4": "int4",
    **dict.fromkeys(NAMED_METHODS),
}

# TGI's names and vLLM's.
KV_DTYPES: dict[str, KvDtype | None] = {
    "auto": None,
    "float16": "float16",
    "bfloat16": "bfloat16",
    "int8": "int8",
    "int8_per_token_head": "int8",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


class ConfigError(Exception):
    """A setting cannot be honoured. The message is one line that names it."""


def _setting(default: Any, text: str, low: int | None = None, high: int = LARGEST_COUNT, also: str = "") -> Any:
    """`also` is its name in vLLM."""
    bounds: dict[str, Any] = {} if low is None else {"ge": low, "le": high}
    return Field(default, description=text, validation_alias=AliasChoices(also) if also else None, **bounds)


class ModelConfig(BaseModel):
    """What both the router and the shards must know."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, protected_namespaces=())

    model_id: str = _setting(..., "A hub id or a folder: of a model, or of a draft that names its model.", also="model")
    revision: str | None = _setting(None, "The branch, tag or commit of --model-id.")
    huggingface_hub_cache: Path | None = _setting(None, "Where downloads are kept.")
    speculate: int | None = _setting(
        None,
        "The most tokens in a draft; 0 is off. Default: 7; with the fixed policy, the draft model's depth.",
        low=0,
        high=MAX_DRAFT_SIZE,
    )
    speculate_policy: Literal["adaptive", "fixed"] = _setting(
        "adaptive", "adaptive verifies the guesses that pay; fixed, always a chain of --speculate."
    )
    allow_runtime_lora_updating: bool = _setting(
        False, "Keep room for adapters, and load and unload them over HTTP, without a restart."
    )
    json_output: bool = _setting(False, "Log JSON lines.")
    max_restarts: int = _setting(3, "Restarts of the shards in a row, before giving up.", low=0)
    health_timeout: int = _setting(20, "Seconds until a silent shard counts as hung.", low=1)


class ShardConfig(ModelConfig):
    """What a shard loads, and how it computes."""

    device: Device = _setting("auto", "auto takes a GPU if there is one.")
    dtype: Dtype = _setting("auto", "auto is the checkpoint's; float32 makes everything fp32.")
    state_dtype: StateDtype = _setting(
        "float32", "How Mamba states are stored. 16 bits halve their memory, with a small error."
    )
    draft_model_id: str | None = _setting(
        None, "Medusa heads, an EAGLE draft, or none. Default: Plait's for the model, or the model's MTP head."
    )
    draft_vocab_size: int | None = _setting(
        None, "Tokens that the draft model scores. Default: its config's; all with the fixed policy.", low=1
    )
    quantize: str | None = _setting(None, "int8, int4, or on a GPU fp8: round the weights as they load.")
    lora_adapters: str | None = _setting(
        None,
        "PEFT adapters, with commas between. Each is NAME=FOLDER or NAME=OWNER/REPOSITORY/SUBFOLDER@REVISION. "
        "The name, the subfolder and the revision are optional.",
    )
    max_loras: int | None = _setting(
        None, "Adapters that may be loaded at once. Default: those of --lora-adapters, and 4 more.", low=1, high=256
    )
    max_lora_rank: int | None = _setting(
        None, "The highest rank of an adapter. Default: 16, or the highest in --lora-adapters.", low=1, high=1024
    )
    pipeline_stages: int = _setting(
        1, "Split the layers over this many groups of shards.", low=1, high=64, also="pipeline_parallel_size"
    )
    random_weights: bool = _setting(False, "Read only config.json, for benchmarks.")
    kernels: Backend = _setting("auto", "auto is triton on a GPU and c on a CPU.")
    mamba_ssm: bool = _setting(False, "Always scan long prefill chunks with mamba-ssm.")
    head_screening: bool = _setting(True, "On a CPU, sample faster with an int8 copy of the head. Tokens are the same.")
    threads: int | None = _setting(
        None, "CPU threads a shard. Default: the cores, divided among the shards.", low=1, high=1024
    )
    kernel_table: Path | None = _setting(
        None, "A file that `plait tune` wrote. Default: the one that it cached, if any."
    )
    kv_cache_dtype: str = _setting(
        "auto",
        "How keys and values are stored: float16, bfloat16, int8, fp8 or fp8_e5m2. "
        "Of the 8-bit ones, int8 errs least. auto is fp32 on a CPU and --dtype on a GPU.",
    )


class RouterConfig(ModelConfig):
    """How the router reads chats, and what it asks of the shards."""

    chat_template: str | None = _setting(None, "A Jinja file or text, in place of the model's.")
    tokenizer_id: str | None = _setting(
        None, "A hub id or a folder whose tokenizer and chat template replace the model's.", also="tokenizer"
    )
    tokenizer_revision: str | None = _setting(None, "The branch, tag or commit of the tokenizer.")
    tokenizer_config_path: Path | None = _setting(None, "In place of the model's tokenizer_config.json.")
    max_input_tokens: int | None = _setting(None, "The longest prompt. Default: --max-total-tokens less one.", low=1)
    max_total_tokens: int | None = _setting(
        None, "The longest prompt plus answer. Default: the model's, if it fits.", low=2, also="max_model_len"
    )
    max_batch_prefill_tokens: int | None = _setting(
        None, "Prompt tokens a step. Default: 256 on a CPU, 8192 on a GPU.", low=1, also="max_num_batched_tokens"
    )
    max_batch_total_tokens: int | None = _setting(None, "Tokens in the KV cache. Default: from the free memory.", low=2)
    max_batch_size: int | None = _setting(
        None, "Requests that run at once; others queue. Default: from the memory.", low=1, also="max_num_seqs"
    )
    max_concurrent_requests: int | None = _setting(
        None, "Requests running or queued; more get a 429. Default: 2,048, within 512 MiB.", low=1
    )
    prefix_caching: bool = _setting(True, "Reuse what earlier requests have computed.", also="enable_prefix_caching")
    prefix_cache_checkpoints: int | None = _setting(
        None, "Mamba states that the cache keeps. Default: from the memory.", low=1
    )
    cuda_memory_fraction: float = _setting(
        1.0, "The share of each GPU's memory to use.", low=0, high=1, also="gpu_memory_utilization"
    )
    cuda_graphs: str | None = _setting(None, "0 turns CUDA graphs off.")
    run_ahead: bool | None = _setting(None, "Send a step before the last one's tokens are back. Default: on a GPU.")
    step_timeout: int = _setting(300, "Seconds until a step counts as hung.", low=1)
    restart_timeout: int = _setting(600, "Seconds that a restart of the shards may take.", low=1)


class EngineConfig(RouterConfig, ShardConfig):
    num_shard: int | None = _setting(
        None, "Processes to split the model over, one a GPU. Default: 1.", low=1, high=64, also="tensor_parallel_size"
    )

    # These are no flags.
    in_process: bool = False  # run the one shard on a thread of this process
    compiler: str = "cc"
    kernel_cache: Path | None = None

    def model_post_init(self, context: Any) -> None:
        if self.quantize not in SCHEMES:
            raise ConfigError(f"--quantize {self.quantize} is not supported; there are int8, int4 and fp8")
        if self.kv_cache_dtype not in KV_DTYPES:
            choices = ", ".join(KV_DTYPES)
            raise ConfigError(f"--kv-cache-dtype {self.kv_cache_dtype} is not supported; choose one of {choices}")
        if not self.cuda_memory_fraction > 0:
            raise ConfigError("--cuda-memory-fraction must be above 0")
        if self.tokenizer_config_path and not self.tokenizer_config_path.is_file():
            raise ConfigError(f"--tokenizer-config-path {self.tokenizer_config_path} is not a file")
        if self.in_process and (self.num_shard or 1) * self.pipeline_stages > 1:
            raise ConfigError("in_process runs one shard; leave it out to use num_shard or pipeline_stages")


@dataclass(frozen=True)
class ModelFiles:
    """What a config names, on this machine."""

    model: Path
    draft: Path | None = None
    adapters: tuple[tuple[str, Path], ...] = ()
    chat_template: str | None = None  # its source
    tokenizer: Path | None = None  # a folder, if it is not the model's
