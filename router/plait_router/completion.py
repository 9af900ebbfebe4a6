"""One request's progress, from its prompt to its finish."""

import secrets

from plait_router.acceptance import Draft, accepted_path
from plait_router.generation import FinishReason, Request, Update, Usage
from plait_router.speculation.calibration import new_trust
from plait_router.speculation.ngram import NgramIndex
from plait_router.text.output import Output


class Completion:
    def __init__(self, request: Request, output: Output) -> None:
        self.request = request
        self.seed = secrets.randbits(64) if request.seed is None else request.seed
        self.tokens = list(request.prompt)  # then the accepted ones
        self.ngrams, self.trust = NgramIndex(), new_trust()
        self.finish_reason: FinishReason | None = None
        self._output = output
        self._accepted = self._rejected = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - self.generated

    def accept(self, draft: Draft, sampled: list[int]) -> int:
        """Take the samples that the draft's path confirms, up to any stop. Return the last node taken."""
        path, before = accepted_path(draft, sampled), len(self.tokens)
        for node in path:
            self.tokens.append(sampled[node])
            self.finish_reason = self._output.push(sampled[node])
            if self.finish_reason:
                break
        accepted = min(len(self.tokens) - before, len(path) - 1)
        self._accepted += accepted
        self._rejected += len(draft.tokens) - accepted
        return node

    def take_update(self) -> Update:
        usage = Usage(len(self.request.prompt), self.generated, self._accepted, self._rejected)
        return Update(*self._output.take(), self.finish_reason, usage)
