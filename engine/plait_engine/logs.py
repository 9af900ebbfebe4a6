"""Sets up the log of the launcher or of a shard."""

import json
import logging
import re
from datetime import UTC, datetime

_ONE_WORD = re.compile(r"[!#-~]*")  # printable ASCII, without a space or a quote


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat()
        line = {"timestamp": timestamp, "level": record.levelname, "message": super().format(record)}
        return json.dumps(line | {"target": record.name} | getattr(record, "fields", {}))


class _PlainLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={_as_one_word(str(value))}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([super().format(record), *fields])


def _as_one_word(value: str) -> str:
    """So that no value can pass for another field, or for another line."""
    return value if _ONE_WORD.fullmatch(value) else json.dumps(value)


def start_log(*, as_json: bool, quiet: bool = False) -> None:
    """A quiet log has errors only."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if as_json else _PlainLines())
    logging.basicConfig(level=logging.ERROR if quiet else logging.WARNING, handlers=[handler])
    logging.captureWarnings(as_json)
    for package in () if quiet else ("plait", "plait_engine", "plait_router", "plait_server"):
        logging.getLogger(package).setLevel(logging.INFO)
