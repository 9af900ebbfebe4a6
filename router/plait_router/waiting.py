"""The completions that have no slot yet."""

from collections import Counter, deque
from collections.abc import Sequence

from plait_router.completion import Completion

MAX_OVERTAKEN = 256


class Waiting:
    """In the order of priority, then of arrival. Nobody is overtaken more than `MAX_OVERTAKEN` times."""

    def __init__(self) -> None:
        self._queue: deque[Completion] = deque()
        self._overtaken: Counter[Completion] = Counter()

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def first(self) -> Completion | None:
        return self._queue[0] if self._queue else None

    def add(self, completion: Completion) -> None:
        at = len(self._queue)
        for other in reversed(self._queue):
            if other.request.priority <= completion.request.priority or self._overtaken[other] >= MAX_OVERTAKEN:
                break
            self._overtaken[other] += 1
            at -= 1
        self._queue.insert(at, completion)

    def put_back(self, completions: Sequence[Completion]) -> None:
        """They have had their turn, so they go first and stay there."""
        self._queue.extendleft(reversed(completions))
        self._overtaken.update(dict.fromkeys(completions, MAX_OVERTAKEN))

    def discard(self, completion: Completion) -> None:
        self._overtaken.pop(completion, None)
        if completion in self._queue:
            self._queue.remove(completion)
