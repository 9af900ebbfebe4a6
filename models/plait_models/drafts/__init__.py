"""Draft models: they guess the tokens that the target will sample."""
