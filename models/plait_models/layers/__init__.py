"""Layers that architectures share. Each loads its own slice of the weights."""
