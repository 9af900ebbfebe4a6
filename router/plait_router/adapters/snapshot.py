"""The router's own copy of an adapter's files."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from plait_proto import shard_pb2 as pb

_PART_BYTES = 2**20


class Snapshot:
    """Every shard gets the same bytes from it, now and after a restart, whatever becomes of the files.

    They are in a file without a name, so they take no memory and never outlast the process.
    """

    def __init__(self, origin: str, files: Sequence[Path]) -> None:
        """This waits for the disk."""
        self.origin = origin  # as the client named it
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as this object)
        weakref.finalize(self, self._copy.close)
        self._spans: dict[str, range] = {}
        for path in files:
            start = self._copy.tell()
            with path.open("rb") as file:
                shutil.copyfileobj(file, self._copy)
            self._spans[path.name] = range(start, self._copy.tell())
        self._copy.flush()

    def parts(self) -> Iterator[pb.AdapterPart]:
        """An empty file has a part too."""
        for name, span in self._spans.items():
            for start in span[::_PART_BYTES] or [span.start]:
                data = os.pread(self._copy.fileno(), min(_PART_BYTES, span.stop - start), start)
                yield pb.AdapterPart(file=name, data=data)
