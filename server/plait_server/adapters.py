"""Takes the files of an adapter that the router sends. Steps go on meanwhile."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from plait_models.adapter_room import AdapterRoom
from plait_models.adapters import Adapter
from plait_models.errors import LoadError
from plait_proto import shard_pb2 as pb

_LONGEST_REFUSAL = 1000  # it may quote the files


def stage_adapter(room: AdapterRoom | None, parts: Iterator[pb.AdapterPart]) -> pb.LoadAdapterReply:
    """No collective runs here, so a rank that refuses leaves no other one waiting."""
    header = next(parts)
    if room is None:
        return pb.LoadAdapterReply(refusal="the shards have no room for adapters")
    with tempfile.TemporaryDirectory(prefix="plait-adapter-") as folder:
        try:
            _write_files(Path(folder), parts)
            adapter = Adapter(header.name, Path(folder), linear_patterns=True)
            room.stage(adapter, number=header.number, slot=header.slot)
        except Exception as error:  # odd files can raise anything, and none may cost the shard its session
            cause = str(error) if isinstance(error, LoadError) else f"the adapter cannot be read: {error!r}"
            return pb.LoadAdapterReply(refusal=cause.replace(folder, header.origin)[:_LONGEST_REFUSAL])
    return pb.LoadAdapterReply()


def forget_adapter(room: AdapterRoom | None, number: int) -> None:
    if room:
        room.forget(number)


def _write_files(folder: Path, parts: Iterable[pb.AdapterPart]) -> None:
    for part in parts:
        with (folder / Path(part.file).name).open("ab") as file:
            file.write(part.data)
