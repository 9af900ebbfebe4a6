"""What the operator chooses about the HTTP API."""

from dataclasses import dataclass, field
from typing import Any

from plait_router.validation.sampling_fields import LogprobsMode, SamplingDefaults


@dataclass(frozen=True)
class ApiSettings:
    model_id: str
    served_names: tuple[str, ...] = ()  # in place of the id
    adapters: tuple[str, ...] = ()  # at the start; `ServedModel.adapters` has those of the moment
    model_sha: str | None = None
    compute_type: str = "1-cpu"  # the shards and their device
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ("*",)
    payload_limit: int = 8 * 2**20
    client_seconds: float = 60
    max_stop_sequences: int = 256  # they are searched after every token, on the loop that all streams share
    max_top_n_tokens: int = 20
    max_best_of: int = 128
    max_client_batch_size: int = 256
    grammars: bool = True
    otlp_endpoint: str | None = None
    otlp_service_name: str = "plait"
    keep_alive_seconds: float = 120  # longer than clients' pools keep a connection, so that they close it first
    allow_control_tokens: bool = False  # in the text of a chat
    validation_workers: int = 2  # for quick requests, and as many for slow ones; 0 uses the router's threads
    validation_seconds: float = 20
    cap_max_tokens: bool = False  # lower a token limit that does not fit, rather than refuse it
    response_store_bytes: int = 256 * 2**20  # 0 turns the store off
    response_store_seconds: float = 3600
    logprobs_mode: LogprobsMode = "raw_logprobs"  # for a request that names none
    prompt_embeds: bool = False
    extra_api_keys: tuple[str, ...] = field(default=(), repr=False)
    template_variables: dict[str, Any] = field(default_factory=dict)  # for a chat that does not set them
    seed: int | None = None  # of the seeds of requests that have none
    docs: bool = True
    adapter_slots: int = 0  # the most that can be loaded at once, if they can come and go

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_names or (self.model_id,)
