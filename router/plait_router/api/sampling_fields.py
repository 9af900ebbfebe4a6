"""The sampling settings that several bodies have, and a checkpoint's defaults for them."""

from typing import Annotated

from pydantic import Field

from plait_router.api.body import Object

Temperature = Annotated[float, Field(ge=0, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.001, le=1000)]  # beyond that, logits could overflow
Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
StopString = Annotated[str, Field(max_length=1024)]


class SamplingDefaults(Object):
    """The fields of generation_config.json that vLLM heeds too."""

    temperature: Temperature = 1.0
    top_p: Share = 1.0
    top_k: TopK = 0
    min_p: Share = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    max_new_tokens: Positive | None = None


def usable_temperature(temperature: float) -> float:
    """Logits divided by less than 1e-5 could overflow, and the draw is as good as greedy."""
    return temperature if temperature >= 1e-5 else 0.0
