"""Says which target a draft was trained for, and finds the draft that ships for a target."""

import logging
from pathlib import Path
from typing import Annotated, Any

from pydantic import PositiveInt, Strict

from plait_models.config import Config, read_json
from plait_models.decoder import Decoder
from plait_models.errors import LoadError

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # 1 has the fingerprint of the final norm alone, and no slim drafts
BUNDLED = Path(__file__).parent / "bundled"


class _Target(Config):
    name: str
    fingerprint: str
    norm_fingerprint: str | None = None  # by which a 4-bit copy of the model is known

    def names(self, target: Decoder) -> bool:
        """These very weights, or a 4-bit checkpoint with their final norm, which quantizing leaves as it is."""
        is_copy = target.loader.weights.has_packed and self.norm_fingerprint == target.norm_fingerprint
        return is_copy or self.fingerprint == target.fingerprint


class _Stamp(Config):
    format_version: Annotated[PositiveInt, Strict()]
    target: _Target


class _Stamped(Config):
    plait: _Stamp | None = None


def stamp(target: Decoder, name: str, model_type: str) -> dict[str, Any]:
    """The value of "plait" in the config.json of a draft trained for this target."""
    trained_for = {"name": name, "model_type": model_type, "fingerprint": target.fingerprint}
    return {"format_version": FORMAT_VERSION, "target": trained_for}


def check_stamp(fields: dict[str, Any], folder: Path, target: Decoder) -> None:
    """Another target only earns a warning: a draft for a fine-tune's base is still useful."""
    trained_for = _trained_for(fields, folder)
    if trained_for and not trained_for.names(target) and trained_for.fingerprint != target.norm_fingerprint:
        log.warning(
            "%s was trained for %s, whose weights are not this model's. The output stays exact, but fewer guesses "
            "may be accepted; train a draft for this model to get the most from speculation",
            folder,
            trained_for.name,
        )


def bundled_draft(target: Decoder) -> Path | None:
    """One that names these very weights comes before one that names only their final norm."""
    by_norm = None
    for path in sorted(BUNDLED.glob("*/config.json")):
        if trained_for := _trained_for(read_json(path), path.parent):
            if trained_for.names(target):
                return path.parent
            if trained_for.fingerprint == target.norm_fingerprint:
                by_norm = by_norm or path.parent
    return by_norm


def _trained_for(fields: dict[str, Any], folder: Path) -> _Target | None:
    match fields:  # before parsing, since a newer stamp may have any shape
        case {"plait": {"format_version": int(version)}} if version > FORMAT_VERSION:
            raise LoadError(
                f"{folder} has draft format {version}, but this Plait reads up to {FORMAT_VERSION}; upgrade Plait"
            )
    found = _Stamped.parse(fields, folder / "config.json").plait
    return found.target if found else None
