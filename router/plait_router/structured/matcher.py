"""A place in a grammar, and the tokens that may follow there."""

from llguidance import LLMatcher


class GrammarError(Exception):
    """A grammar is invalid, or too complex to follow. It fails its own request only."""


class Matcher:
    """It never changes, so choices can share one, and a wrong guess leaves no trace."""

    def __init__(self, state: LLMatcher) -> None:
        self._state = state
        self.mask = state.compute_bitmask()  # a bit a token, lowest first
        if state.is_error():
            raise GrammarError(" ".join(state.get_error().split())[:400])
        if state.is_stopped() and not state.is_accepting():
            raise GrammarError("no text fits the grammar")

    def allows(self, token: int) -> bool:
        return self.mask[token >> 3] >> (token & 7) & 1 == 1

    def after(self, token: int) -> "Matcher":
        state = self._state.deep_copy()
        state.consume_token(token)
        return Matcher(state)
