"""Which adapters are loaded, which slot of the shards each has, and how many requests use it. It does no I/O."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from plait_proto import shard_pb2 as pb
from plait_router.adapters.snapshot import Snapshot
from plait_router.validation.errors import ApiError


@dataclass(eq=False)
class Version:
    """One load of a name."""

    name: str
    number: int  # never given twice. It salts the prefix cache and the archive of n-grams.
    slot: int
    snapshot: Snapshot | None = None  # None if the shards load it themselves as they start
    requests: int = 0  # queued or running
    gone: asyncio.Event = field(default_factory=asyncio.Event)  # it has lost its name, and its last request has ended

    def parts(self) -> Iterator[pb.AdapterPart]:
        """What a shard needs to load it."""
        assert self.snapshot
        yield pb.AdapterPart(number=self.number, slot=self.slot, name=self.name, origin=self.snapshot.origin)
        yield from self.snapshot.parts()


class Adapters:
    """A version that has lost its name keeps its slot until its requests end. The next one there waits for that."""

    def __init__(self, names: Sequence[str] = (), slots: int = 0) -> None:
        """`names` are those that the shards start with. Without `slots`, no other can be loaded."""
        self.slots = slots
        self.numbers = {name: slot + 1 for slot, name in enumerate(names)}  # the adapters that requests can name now
        self._versions = {number: Version(name, number, slot=number - 1) for name, number in self.numbers.items()}
        self._arriving: dict[str, Version] = {}
        self._new_numbers = itertools.count(len(names) + 1)

    @property
    def versions(self) -> list[Version]:
        """Those that have a name or a request, oldest first."""
        return list(self._versions.values())

    def current(self, name: str) -> Version:
        """For a request that has been checked, which takes time."""
        if name not in self.numbers:
            raise ApiError(f"the adapter {name!r} has just been unloaded", "model", status=404, code="model_not_found")
        return self._versions[self.numbers[name]]

    def acquire(self, version: Version) -> None:
        version.requests += 1

    def release(self, version: Version) -> None:
        version.requests -= 1
        self._drop_if_unused(version)

    def may_run(self, version: Version) -> bool:
        """Its first admission writes it over the slot, so no earlier version may still need that."""
        return version is next(each for each in self._versions.values() if each.slot == version.slot)

    def has_slot_for(self, name: str) -> bool:
        return self._choose_slot(name) is not None

    def reserve(self, name: str) -> Version:
        """A number and a slot for a load, which must end in `publish` or `abandon`. A name has one load at a time."""
        if (slot := self._choose_slot(name)) is None:
            message = f"the limit of {self.slots} loaded at once is reached; unload an adapter or raise --max-loras"
            raise ApiError(message, code="too_many_adapters")
        self._arriving[name] = Version(name, next(self._new_numbers), slot)
        return self._arriving[name]

    def abandon(self, version: Version) -> None:
        del self._arriving[version.name]

    def publish(self, version: Version) -> Version | None:
        """New requests get this version. Return the one that had its name, if any."""
        replaced = self._versions.get(self.numbers.get(version.name, 0))
        self._versions[version.number] = self._arriving.pop(version.name)
        self.numbers[version.name] = version.number
        if replaced:
            self._drop_if_unused(replaced)
        return replaced

    def retire(self, name: str) -> Version:
        """No new request gets it."""
        version = self._versions[self.numbers.pop(name)]
        self._drop_if_unused(version)
        return version

    def _choose_slot(self, name: str) -> int | None:
        """Among the name's own and those without a name, the one with the fewest requests to wait for."""
        named = {each: self._versions[number].slot for each, number in self.numbers.items()}
        taken = {*named.values(), *(each.slot for each in self._arriving.values())}
        free = [slot for slot in range(self.slots) if slot not in taken]
        choices = [named[name], *free] if name in named else free
        return min(choices, key=self._requests_in, default=None)

    def _requests_in(self, slot: int) -> int:
        return sum(each.requests for each in self._versions.values() if each.slot == slot)

    def _drop_if_unused(self, version: Version) -> None:
        if not version.requests and self.numbers.get(version.name) != version.number:
            del self._versions[version.number]
            version.gone.set()
