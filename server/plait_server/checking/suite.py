"""The cases that cover a model: each of its calls, in each range of tokens that serving can reach."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from plait_kernels.interface import Kernels
from plait_kernels.variants import TOKEN_RANGES, token_range
from plait_proto import shard_pb2 as pb
from plait_server.cache.pools import PoolSize, pages_for
from plait_server.checking.calls import MIXERS, RECURRENCES, SAMPLERS, SCREENING, Call, record_calls
from plait_server.checking.case import Case
from plait_server.checking.mixers import AllLayersCase, DecodeCase, PrefillCase
from plait_server.checking.tokenwise import ProjectionCase, SamplerCase, ScreeningCase
from plait_server.step.graphs import PROMPT_STEP_TOKENS
from plait_server.step.runner import Models

MakeCase = Callable[[], Case]  # a case holds its inputs, so only one lives at a time

# Token counts, for each of TOKEN_RANGES. Odd ones leave a ragged last tile.
SHORT = 1, 3, 15, 63, 255, 1023, 4095
FULL = *SHORT, *(end + 1 for end in TOKEN_RANGES[:-1]), *TOKEN_RANGES[1:]
TYPICAL = 1, 4, 8, 32, 128, 768, 4096
_TOKENWISE_CASES: dict[str, Callable[..., Case]] = {SCREENING: ScreeningCase} | dict.fromkeys(SAMPLERS, SamplerCase)


@dataclass(frozen=True)
class Suite:
    kernels: Kernels
    calls: list[Call]
    serving: PoolSize  # the slots, rings and page tables, at most
    prefill_tokens: int
    trees: bool

    @classmethod
    def of(cls, models: Models, limits: pb.WarmupRequest) -> "Suite":
        """Every shard must call this."""
        width = limits.max_draft_size + 1
        branches = max(limits.draft_branches, 1)
        pages = pages_for(limits.max_total_tokens + limits.max_draft_size)
        kernels = models.target.kernels
        padded_prompts = PROMPT_STEP_TOKENS[-1] if kernels.device.type == "cuda" else 0
        return cls(
            kernels=kernels,
            calls=record_calls(models, width, branches),
            serving=PoolSize(limits.max_slots, pages, pages, width),
            prefill_tokens=max(limits.max_prefill_tokens, padded_prompts, 1),
            trees=branches > 1 and width > 2,
        )

    def cases(self, counts: Sequence[int]) -> list[MakeCase]:
        """A case comes after those of the ops that it needs besides its own."""
        samples = self.serving.slots * self.serving.width
        cases: list[MakeCase] = []
        for call in self.calls:
            if call.op in MIXERS:
                cases += self._mixer_cases(call, counts)
                continue
            most = samples + (self.prefill_tokens if call.takes_prompts else self.serving.slots)
            kind = _TOKENWISE_CASES.get(call.op, ProjectionCase)
            cases += [partial(kind, self.kernels, call, tokens) for tokens in _up_to(most, counts)]
        return cases

    def _mixer_cases(self, call: Call, counts: Sequence[int]) -> Iterator[MakeCase]:
        kernels = self.kernels
        serving = self.serving
        for tokens in _up_to(self.prefill_tokens, counts):
            for in_graph in False, True:
                yield partial(PrefillCase, kernels, call, tokens, serving, in_graph=in_graph)
        row_counts = _up_to(serving.slots, counts)
        for width in sorted({1, serving.width}):
            for rows in row_counts:
                yield partial(DecodeCase, kernels, call, rows, serving, width=width)
        for rows in row_counts if self.trees else ():
            yield partial(DecodeCase, kernels, call, rows, serving, width=serving.width, trees=True)
        if self.trees:
            yield partial(AllLayersCase, kernels, call, row_counts[-1], serving, "keep_layers")
        if call.op in RECURRENCES:
            yield partial(AllLayersCase, kernels, call, row_counts[-1], serving, "fold_layers")


def _up_to(most: int, counts: Sequence[int]) -> list[int]:
    """The range of `most` is reached too, if only by `most` itself."""
    return sorted({min(count, most) for count in counts if token_range(count) <= token_range(most)})
