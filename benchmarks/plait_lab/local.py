"""The scheduler and the step runner in one process, on random weights."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from plait_proto import shard_pb2 as pb
from plait_router.acceptance import Draft
from plait_router.completion import Completion
from plait_router.generation import Request
from plait_router.scheduler import Scheduler
from plait_router.speculation.policy import Offers, room_for
from plait_router.startup import capacity_of
from plait_router.text.output import Output
from plait_server.runner import Models
from plait_server.warmup import warm_up


def random_requests(count: int, prompt: int, answer: int, vocab_size: int) -> list[Request]:
    """Sampled at temperature 1, so that experts are routed as by varied text."""
    rng = random.Random(prompt)
    prompts = (tuple(rng.choices(range(vocab_size), k=prompt)) for _ in range(count))
    return [Request(each, answer, temperature=1, seed=rng.getrandbits(64)) for each in prompts]


class ScriptedPolicy:
    """Verifies the chain that `guess` gives for each sequence."""

    uses_ngrams = False

    def __init__(self, size: int, guess: Callable[[Completion], Sequence[int]]) -> None:
        self.size, self._guess = size, guess

    def choose(self, offers: Offers, *, with_prompts: bool) -> tuple[list[Draft], int]:
        return [Draft.chain(self._guess(each)[: room_for(each, self.size)]) for each, _ in offers], 0

    def observe(self, seconds: float | None) -> None:
        pass


class LocalRun:
    def __init__(
        self,
        models: Models,
        requests: Sequence[Request],
        policy: ScriptedPolicy | None = None,
        *,
        prefill: int = 2048,
        graphs: bool = True,
    ) -> None:
        """The caches start full of NaN."""
        longest = max(len(each.prompt) + each.max_tokens for each in requests)
        limits = pb.WarmupRequest(
            max_prefill_tokens=prefill,
            max_total_tokens=longest,
            max_draft_size=policy.size if policy else 0,
            max_slots=len(requests),
            exact_slots=True,
            cache_tokens=len(requests) * (longest + 64),
            no_graphs=not graphs,
        )
        self._runner, size = warm_up(models, limits)
        for cache in self._runner.caches:
            for tensor in vars(cache).values():
                tensor.fill_(torch.nan)
        found = models.describe(size, prefix_cache=False)
        self._scheduler = Scheduler(capacity_of(limits, found, shard_drafts=False, run_ahead=graphs), policy)
        self.completions = [Completion(each, Output(each, None, frozenset())) for each in requests]
        for completion in self.completions:
            self._scheduler.add(completion)

    def steps(self) -> Iterator[pb.StepRequest]:
        """Each once it has run, until all requests have ended. The i-th request has slot i."""
        flying: deque[tuple[pb.StepRequest, Callable[[], pb.StepReply]]] = deque()
        while (step := self._scheduler.plan()) or flying:
            if step:
                flying.append((step, self._runner.launch(step)))
            else:
                done, collect = flying.popleft()
                self._scheduler.apply(collect())
                yield done

    def finish(self) -> list[Completion]:
        deque(self.steps(), maxlen=0)
        return self.completions
