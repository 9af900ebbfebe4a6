"""A place in a grammar, and the tokens that may follow there."""

import time

from llguidance import LLMatcher

# Masks are computed on the loop that all streams share. A usual one takes under a millisecond.
_SECONDS_A_TOKEN, _SECONDS_IN_HAND = 0.02, 2.0
_CLEARER = {
    "coerce_one_of": "oneOf cannot be enforced where its branches overlap; use anyOf",
    "NoExtensionBias": "no text fits the grammar",
}


class GrammarError(Exception):
    """A grammar is invalid, or too complex to follow. It fails its own request only."""


class Matcher:
    """It never changes, so choices can share one, and a wrong guess leaves no trace."""

    def __init__(self, state: LLMatcher, seconds: float = _SECONDS_IN_HAND) -> None:
        """This mask and later ones may take `seconds` of the processor, and a little more for each token."""
        began, self._state = time.thread_time(), state
        self.mask = state.compute_bitmask()  # a bit a token, lowest first
        self._seconds = min(seconds + _SECONDS_A_TOKEN - (time.thread_time() - began), _SECONDS_IN_HAND)
        if self._seconds < 0:
            raise GrammarError(f"it is too complex: its masks keep taking over {1000 * _SECONDS_A_TOKEN:.0f} ms")
        if state.is_error():
            message = " ".join(state.get_error().replace("<non-verbose/>", "").split())[:400]
            raise GrammarError(next((clearer for sign, clearer in _CLEARER.items() if sign in message), message))
        if state.is_stopped() and not state.is_accepting():
            raise GrammarError("no text fits the grammar")

    def allows(self, token: int) -> bool:
        return self.mask[token >> 3] >> (token & 7) & 1 == 1

    def after(self, token: int) -> "Matcher":
        state = self._state.deep_copy()
        state.consume_token(token)
        return Matcher(state, self._seconds)
