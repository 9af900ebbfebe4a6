"""Decides what each step verifies. Nothing here can change a token."""
