"""Hands out slots or pages."""


class Pool:
    """Numbers from 0 to `size`. Those given back go out first, so a CPU shard touches as little memory as it can."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._never_used = 0  # and all above it
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.size - self._never_used + len(self._returned)

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        taken = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        fresh = range(self._never_used, self._never_used + count - len(taken))
        self._never_used = fresh.stop
        return [*taken, *fresh]

    def give_back(self, numbers: list[int]) -> None:
        self._returned += reversed(numbers)
