"""Cases for the ops that treat every token alike: projections, norms, experts and sampling, on the real weights."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import Experts, Sampling
from plait_kernels.reference.sampling import gumbel_noise
from plait_server.checking.calls import Call
from plait_server.checking.case import TOLERANCES, Case, relative_error

Arguments = dict[str, Any]
_SETTINGS = (0.7, 0, 0.9), (1.0, 50, 1.0), (0.0, 0, 1.0), (1.3, 40, 0.8), (1.0, 0, 1.0)  # temperature, top-k, top-p
_SCREENED_SETTINGS = (0.0, 0, 1.0), (1.0, 0, 1.0), (1.3, 2, 0.8)  # top-p alone would take the full product
_MASS_SLACK = 1e-5  # sums of probabilities differ by less than this between orders of addition


class _TokenwiseCase(Case):
    """A large case repeats some distinct tokens, so the reference's work stays small."""

    most_distinct: int  # a prime, so that no tile size hides a token in the wrong place

    def __init__(self, kernels: Kernels, call: Call, tokens: int) -> None:
        super().__init__(kernels, call, tokens, f"{tokens} token{'s' * (tokens > 1)}")
        self._distinct = min(tokens, self.most_distinct)

    @abstractmethod
    def _random_inputs(self) -> Arguments:
        """The arguments that have a row for each distinct token."""

    @cached_property
    def _inputs(self) -> Arguments:
        return self._random_inputs()

    @cached_property
    def _want(self) -> Any:
        return self._repeat(self._run(self.reference, self._inputs))

    def prepare(self) -> None:
        _ = self._want

    def run(self) -> Any:
        return self._run(self.kernels, self._repeat(self._inputs))

    def workload(self) -> tuple[Callable[[], object], int]:
        inputs = self._repeat(self._inputs)
        op = getattr(self.kernels, self.op)

        def work() -> None:
            for arguments in self.call.layers:
                op(**arguments | inputs)

        return work, len(self.call.layers)

    def _run(self, kernels: Kernels, inputs: Arguments) -> Any:
        return getattr(kernels, self.op)(**self.call.layers[0] | inputs)

    def _random_sampling(self, settings: Sequence[tuple[float, int, float]]) -> Sampling:
        """The distinct tokens take these settings in turn."""
        rows = [settings[row % len(settings)] for row in range(self._distinct)]
        temperature, top_k, top_p = torch.tensor(rows, device=self.kernels.device).T.contiguous()
        low, high, positions = (1e8 * self.randn(3, self._distinct)).int()
        return Sampling(temperature, top_k.int(), top_p, low, high, positions.abs() % 100_000)

    def _repeat(self, value: Any) -> Any:
        match value:
            case Tensor():
                return value[torch.arange(self.tokens, device=value.device) % self._distinct]
            case Sampling():
                return Sampling(**self._repeat(vars(value)))
            case dict():
                return {name: self._repeat(each) for name, each in value.items()}
        return tuple(map(self._repeat, value))


class ProjectionCase(_TokenwiseCase):
    most_distinct = 509

    def __init__(self, kernels: Kernels, call: Call, tokens: int) -> None:
        super().__init__(kernels, call, tokens)
        if call.has_quantized_weights:  # their products keep only 16 bits of the activations
            self.tolerance = max(self.tolerance, TOLERANCES[torch.float16])

    def error(self, got: Tensor) -> float:
        want = self._want
        if self.op == "with_squares":  # its last column is far larger than the others
            return max(relative_error(got[:, part], want[:, part]) for part in (slice(-1), slice(-1, None)))
        return relative_error(got, want)

    def _random_inputs(self) -> Arguments:
        recorded = self.call.layers[0]
        inputs = {
            name: self.randn(self._distinct, recorded[name].shape[1]).to(recorded[name].dtype)
            for name in ("x", "projected", "total", "residual")
            if recorded.get(name) is not None
        }
        if self.op == "embed":
            vocab = recorded["table"].outputs
            beyond = 1  # a token of another shard
            spread = torch.linspace(vocab - 1, 0, self._distinct, device=self.kernels.device).int()
            spread[1:2] = vocab + beyond
            inputs["tokens"] = recorded["first_token"] + spread
        if "total" in inputs:
            inputs["total"][:, -1] = recorded["width"] * inputs["total"][:, -1].exp()
        if recorded.get("experts"):
            inputs["x"] = self._clearly_routed(recorded["experts"])
        if self.op == "run_experts":
            scores = self.randn(self._distinct, len(recorded["stack"].down.data))
            shares, chosen = scores.sigmoid().topk(recorded["chosen"].shape[1])
            inputs |= {"chosen": chosen.int(), "shares": shares}
        if "residual" in inputs:  # a larger one would hide the op's own part
            own_part = self._run(self.reference, inputs | {"residual": 0 * inputs["residual"]})
            inputs["residual"] *= own_part.square().mean().sqrt()
        return inputs

    def _clearly_routed(self, experts: Experts) -> Tensor:
        """Tokens whose last chosen expert is well ahead of the next, so that rounding cannot change the choice."""
        x = self.randn(3 * self._distinct + 32, experts.router.inputs)
        if experts.top_k == experts.router.outputs:
            return x[: self._distinct]
        logits = self.reference.linear(x, experts.router, norm=self.call.layers[0]["norm"])
        last, next_best = logits.topk(experts.top_k + 1).values[:, -2:].T
        return x[(last - next_best).topk(self._distinct).indices]


class SamplerCase(_TokenwiseCase):
    """A near tie may go either way, so a token is judged by the score that the reference gives it."""

    most_distinct = 61

    def __init__(self, kernels: Kernels, call: Call, tokens: int) -> None:
        super().__init__(kernels, call, tokens)
        self.tolerance = TOLERANCES[torch.float32]

    def error(self, got: Any) -> float:
        if self.op == "cutoff":
            lowest, highest = self._cutoff_bounds
            return 0.0 if bool(((lowest <= got) & (got <= highest)).all()) else torch.inf
        scores, tokens, *log_sums = (part.view(self.tokens, -1) for part in got)
        want_scores, _, *want_log_sums = (part.view(self.tokens, -1) for part in self._want)
        pairs = (scores, want_scores), (self._scores_of(tokens, self._repeat(self._inputs)), want_scores)
        return max(relative_error(*pair) for pair in (*pairs, *zip(log_sums, want_log_sums, strict=True)))

    @cached_property
    def _cutoff_bounds(self) -> tuple[Tensor, Tensor]:
        logits = self._inputs["logits"]
        sampling = self._inputs["sampling"]

        def cutoff(slack: float) -> Tensor:
            top_p = torch.where(sampling.top_p < 1, sampling.top_p + slack, 1)
            return self._repeat(self.reference.cutoff(logits, replace(sampling, top_p=top_p)))

        return cutoff(_MASS_SLACK), cutoff(-_MASS_SLACK)

    def _scores_of(self, tokens: Tensor, inputs: Arguments) -> Tensor:
        recorded = self.call.layers[0]
        logits = inputs["logits"]
        sampling = inputs["sampling"]
        if self.op == "candidates":
            token_ids, order = recorded["token_ids"].sort()
            columns = order[torch.searchsorted(token_ids, tokens).clamp(max=len(order) - 1)]
        else:
            columns = (tokens.long() - recorded.get("first_token", 0)).clamp(0, logits.shape[1] - 1)
        logit = logits.gather(1, columns)
        noise = gumbel_noise(sampling, tokens.long())
        temperature = sampling.temperature[:, None]
        if self.op == "candidates":
            return logit + temperature * noise
        return torch.where(temperature > 0, logit / temperature + noise, logit)

    def _random_inputs(self) -> Arguments:
        recorded = self.call.layers[0]
        sampling = self._random_sampling(_SETTINGS)
        logits = 3 * self.randn(self._distinct, recorded["logits"].shape[1])
        inputs: Arguments = {"logits": logits, "sampling": sampling}
        if recorded.get("cutoff") is not None:
            inputs["cutoff"] = self.reference.cutoff(inputs["logits"], sampling)
        return inputs


class ScreeningCase(_TokenwiseCase):
    """A screened head must give the very samples of the full product, which has cases of its own."""

    most_distinct = 61

    def error(self, got: tuple[Tensor, Tensor]) -> float:
        return 0.0 if all(map(torch.equal, got, self._want)) else torch.inf

    def _random_inputs(self) -> Arguments:
        x = self.randn(self._distinct, self.call.layers[0]["x"].shape[1])
        return {"x": x, "sampling": self._random_sampling(_SCREENED_SETTINGS)}

    def _run(self, kernels: Kernels, inputs: Arguments) -> tuple[Tensor, Tensor]:
        arguments = self.call.layers[0] | inputs
        if kernels is self.reference:
            logits = self.kernels.linear(inputs["x"], arguments["screen"].exact, scale=arguments["scale"])
        else:
            logits = kernels.screened_logits(**arguments)
        sampling = inputs["sampling"]
        return self.kernels.sample(logits, sampling, arguments["first_token"], self.kernels.cutoff(logits, sampling))
