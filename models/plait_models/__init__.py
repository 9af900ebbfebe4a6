"""Architectures, draft models and sharded loading."""
