"""Operands and step histories for comparing a back end with the reference."""
