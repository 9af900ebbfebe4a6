"""What a shard process is told at its start. This needs no torch."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
StateDtype = Literal["float32", "float16", "bfloat16"]
KvDtype = Literal["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"]  # as torch names them
Backend = Literal["auto", "reference", "c", "triton"]
Scheme = Literal["int8", "fp8", "int4"]  # as in the kernels, whose module needs torch


class ShardSettings(BaseModel, frozen=True):
    model: Path
    draft: Path | None = None
    bundled_draft: bool = True  # without `draft`, use the one that Plait ships for this model, or its MTP head
    draft_vocab_size: int | None = None  # the draft model guesses among this many tokens
    speculate: int | None = None
    random_weights: bool = False
    shards: int = 1  # of each stage
    stages: int = 1
    quantize: Scheme | None = None
    adapters: tuple[tuple[str, Path], ...] = ()
    device: Device = "auto"
    dtype: Dtype = "auto"
    state_dtype: StateDtype = "float32"
    kernels: Backend = "auto"
    mamba_ssm: bool = False
    threads: int | None = None
    json_output: bool = False
    compiler: str = "cc"
    kernel_cache: Path | None = None
    kernel_table: Path | None = None  # in place of the one that `plait tune` has cached
    head_screening: bool = True
    kv_dtype: KvDtype | None = None  # of the KV cache, if not the back end's own
    adapter_updates: bool = False  # keep room for adapters that the router sends later
    max_loras: int | None = None
    max_lora_rank: int | None = None

    @property
    def cache(self) -> Path:
        return self.kernel_cache or Path.home() / ".cache" / "plait"

    @property
    def processes(self) -> int:
        return self.shards * self.stages


class Node(BaseModel, frozen=True):
    """The place of a shard that torchrun has started."""

    rank: int
    local_rank: int
    address: str
    secret: str = Field(repr=False)
    tls: tuple[bytes, bytes] | None = Field(repr=False)  # its key and its certificate, in PEM
