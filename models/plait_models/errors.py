"""The error of a model that cannot be loaded."""

from pathlib import Path


class LoadError(Exception):
    """The message is one line that names the cause."""


def check_fit(draft: Path, what: str, drafts: int, targets: int) -> None:
    if drafts != targets:
        raise LoadError(f"{draft} is a draft for another model: its {what} is {drafts}, but the target's is {targets}")
