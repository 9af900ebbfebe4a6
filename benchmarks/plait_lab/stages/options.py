"""What a run of the benchmark is asked to do. Every stage's process gets a copy."""

from pathlib import Path

from pydantic import BaseModel

from plait_server.settings import Backend, Device, Dtype, Scheme, ShardSettings, StateDtype

BATCHES = (1, 8, 32, 128)
PROMPTS = (128, 1024, 8000)
_LONG_OVER_SHORT = 9


class Options(BaseModel, frozen=True):
    shape: Path
    output: Path
    device: Device
    dtype: Dtype
    state_dtype: StateDtype
    kernels: Backend
    kernel_table: Path | None
    batches: tuple[int, ...]
    prompts: tuple[int, ...]  # tokens of the prompts whose first token is timed
    context: int  # tokens of all other prompts
    answer: int  # tokens of the longest answer
    rounds: int
    start_timeout: float
    prefill: int | None = None  # prompt tokens in a step, if not the server's default
    tune_minutes: float | None = None  # less than the stage allows
    quantize: Scheme | None = None

    @property
    def short_answer(self) -> int:
        return max(1, self.answer // _LONG_OVER_SHORT)

    @property
    def subject(self) -> dict[str, str]:
        """A check speaks only for timings with the same subject."""
        return {"shape": self.shape.resolve().name} | self._kernel_choices()

    def model_flags(self) -> list[str]:
        """For `plait serve`, `check` and `tune`."""
        flags = ["--model-id", str(self.shape), "--random-weights"]
        for name, value in self._kernel_choices().items():
            flags += [f"--{name.replace('_', '-')}", value]
        if self.prefill:
            flags += ["--max-batch-prefill-tokens", str(self.prefill)]
        return flags

    def table_flags(self) -> list[str]:
        return ["--kernel-table", str(self.kernel_table)] if self.kernel_table else []

    def serve_flags(self) -> list[str]:
        return [*self.model_flags(), *self.table_flags()]

    def batch_flags(self) -> list[str]:
        """A stream's next request may arrive while the server still counts its last one."""
        largest = max(self.batches)
        return ["--max-batch-size", str(largest), "--max-concurrent-requests", str(2 * largest)]

    def shard_settings(self) -> ShardSettings:
        fields = {"model": self.shape, "random_weights": True, "speculate": 0, "kernel_table": self.kernel_table}
        return ShardSettings.model_validate(fields | self._kernel_choices())

    def _kernel_choices(self) -> dict[str, str]:
        always = {"device": self.device, "dtype": self.dtype, "state_dtype": self.state_dtype, "kernels": self.kernels}
        return always | ({"quantize": self.quantize} if self.quantize else {})


def step_label(batch: int) -> str:
    return f"Step, batch {batch}"


def prompt_label(tokens: int) -> str:
    return f"First token, prompt of {tokens:,}"
