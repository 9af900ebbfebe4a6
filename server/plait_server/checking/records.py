"""What checks have found on this machine, as files in the cache.

A file's name covers the source of the kernels, so it needs no format version. One that does not parse counts as empty.
"""

import hashlib
import json
import logging
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from plait_server.checking.suite import Suite
from plait_server.checking.verify import Verdict
from plait_server.checking.versions import versions
from plait_server.storage import write_atomically

log = logging.getLogger(__name__)

T = TypeVar("T")
_VERDICT = TypeAdapter(Verdict)
_CRASHES = TypeAdapter(list[str])


class Records:
    def __init__(self, suite: Suite, cache: Path) -> None:
        self._suite = suite
        self._folder = cache / "checks"
        self._versions = versions(suite.kernels)
        self.crashes_path = self._path("crashes")
        self.verdict_path = self._verdict_path()

    def crashes(self) -> list[str]:
        """The variants that have crashed the GPU's context, with any model or table. Nothing tries them again."""
        return _read(self.crashes_path, _CRASHES, [])

    def add_crashes(self, rejections: list[str]) -> None:
        _write(self.crashes_path, _CRASHES.dump_json(sorted({*self.crashes(), *rejections})))

    def verdict(self) -> Verdict:
        return _read(self.verdict_path, _VERDICT, Verdict())

    def save(self, verdict: Verdict) -> None:
        if verdict != self.verdict():
            _write(self.verdict_path, _VERDICT.dump_json(verdict))

    def _verdict_path(self) -> Path:
        kernels = self._suite.kernels
        selector = self._suite.kernels.selector
        dtypes = kernels.cache_dtype, kernels.state_dtype, kernels.kv_dtype
        shape = [call.label for call in self._suite.calls], *map(str, dtypes)
        table = selector and {site: str(variant) for site, variant in selector.tuned.items()}
        dependent = selector and selector.wants_dependent
        return self._path("verdict", shape, table, dependent, self.crashes())

    def _path(self, kind: str, *more: object) -> Path:
        identity = json.dumps([self._versions, *more], sort_keys=True)
        return self._folder / f"{kind}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def _read(path: Path, adapter: TypeAdapter[T], empty: T) -> T:
    try:
        return adapter.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return empty


def _write(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        log.warning(f"Cannot write {path} ({error.strerror}), so the next start will check the kernels again")
