"""Drafts without a model: text that has appeared before tends to go on as it did then."""

from collections.abc import Sequence

LONGEST, SHORTEST = 4, 2
_LONGEST_MATCH = 32


class NgramIndex:
    """Where each short run of a growing sequence last ended. A token costs the same however long the sequence is."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def extend(self, tokens: Sequence[int], upto: int) -> None:
        """Index the runs that end before position `upto`, and so have a token after them."""
        for end in range(self._indexed, upto):
            for size in range(SHORTEST, min(LONGEST, end) + 1):
                self._ends[tuple(tokens[end - size : end])] = end
        self._indexed = max(self._indexed, upto)

    def guess(self, tokens: Sequence[int], count: int) -> tuple[list[int], int]:
        """What followed the latest earlier occurrence of the longest indexed suffix, and how far back the two match."""
        self.extend(tokens, len(tokens))
        for size in range(LONGEST, SHORTEST - 1, -1):
            if (end := self._ends.get(tuple(tokens[-size:]))) is not None:
                period = len(tokens) - end  # a copy that reaches the end goes on with its own tokens
                matched = size
                while matched < min(end, _LONGEST_MATCH) and tokens[end - matched - 1] == tokens[-matched - 1]:
                    matched += 1
                return [tokens[end + i % period] for i in range(count)], matched
        return [], 0
