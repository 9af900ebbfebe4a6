"""The pool of saved Mamba states. A state cannot be cut back, so a hybrid's prefix is reused only up to one."""

from collections.abc import Sequence

from plait_router.cache.pool import Pool
from plait_router.cache.tree import Checkpoint, Node, Tokens


class Checkpoints:
    def __init__(self, size: int, page_size: int) -> None:
        self.pool, self._page_size = Pool(size), page_size
        self._saved: dict[int, Checkpoint] = {}

    def longest(self, path: Sequence[Node], tokens: Sequence[int], limit: int) -> Checkpoint | None:
        """Of those for at most `limit` of these tokens. `path` leads from the root through their pages."""
        for depth in range(limit // self._page_size, -1, -1):
            start, checkpoints = depth * self._page_size, path[depth].checkpoints
            for end in range(min(limit, start + self._page_size - 1), start - 1, -1) if checkpoints else ():
                if found := checkpoints.get(tuple(tokens[start:end])):
                    return found
        return None

    def add(self, node: Node, tail: Tokens, length: int, now: int) -> Checkpoint | None:
        """Where to save a state, unless it is there already."""
        if known := node.checkpoints.get(tail):
            known.used = now
            return None
        if not self.pool.free:
            # All have the same bytes, and a hit saves the compute of all its tokens. Age stands for a hit's odds.
            self.drop(min(self._saved.values(), key=lambda each: each.length / (now - each.used + 1)))
        checkpoint = Checkpoint(self.pool.take(), length, node, tail, now)
        self._saved[checkpoint.number] = node.checkpoints[tail] = checkpoint
        return checkpoint

    def drop(self, checkpoint: Checkpoint) -> None:
        del self._saved[checkpoint.number], checkpoint.node.checkpoints[checkpoint.tail]
        self.pool.give_back(checkpoint.number)
