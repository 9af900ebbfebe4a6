"""A shard's record of its slots: it turns the router's changes into whole rows."""

from dataclasses import dataclass, field

from plait_proto import shard_pb2 as pb
from plait_server.pools import PoolSize


class ProtocolError(Exception):
    """The router sent a step that this shard cannot run."""


@dataclass
class Slot:
    settings: pb.Admission
    length: int = 0  # confirmed tokens in the caches
    folded: int = 0  # of those, the tokens in the Mamba state
    pages: int = 0
    last_token: int = 0  # confirmed, and not yet in the caches
    step: int = -1  # the step that `sampled` is from, until its verdict
    sampled: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Row:
    slot: int
    settings: pb.Admission
    tokens: list[int]
    start: int
    folded: int
    fold_to: int
    decoding: bool
    samples: int  # how many of the last tokens are sampled after
    next_token: int  # of a prompt that goes on
    next_draft_depth: int

    @property
    def filtered(self) -> bool:
        settings = self.settings
        return self.samples > 0 and settings.temperature > 0 and (settings.top_k > 0 or settings.top_p < 1)


class Sequences:
    def __init__(self, size: PoolSize) -> None:
        self._size = size
        self._slots: dict[int, Slot] = {}

    def begin(self, step: pb.StepRequest) -> tuple[list[Row], list[tuple[int, int, int]]]:
        """The step's rows, and the page table's new entries as (slot, index, page)."""
        for verdict in step.verdicts:
            for number, node in zip(verdict.slots, verdict.nodes, strict=True):
                self._confirm(self._slots[number], verdict.step, node)
        for number in step.released_slots:
            del self._slots[number]
        for admission in step.admissions:
            if admission.HasField("scoring"):
                raise ProtocolError("log-probabilities and penalties are not supported")
            self._slots[admission.slot] = Slot(admission)
        entries = []
        for row in step.rows:
            slot = self._slots[row.slot]
            entries += [(row.slot, index, page) for index, page in enumerate(row.new_pages, slot.pages)]
            slot.pages += len(row.new_pages)
        return [self._expand(row, self._slots[row.slot]) for row in step.rows], entries

    def finish(self, step: int, row: Row, sampled: list[int], draft: list[int]) -> None:
        slot = self._slots[row.slot]
        # Nodes join the length with their verdict. A rejection needs no more than that: later rows overwrite the rest.
        slot.length, slot.folded = row.start + len(row.tokens) - row.samples, row.fold_to
        slot.step, slot.sampled, slot.draft = step, sampled, draft

    def _confirm(self, slot: Slot, step: int, node: int) -> None:
        if step != slot.step or not 0 <= node < len(slot.sampled):
            raise ProtocolError(f"slot {slot.settings.slot} has no node {node} in step {step}")
        slot.length += node + 1
        slot.last_token, slot.sampled = slot.sampled[node], []

    def _expand(self, row: pb.Row, slot: Slot) -> Row:
        if slot.sampled:
            raise ProtocolError(f"slot {row.slot} still awaits the verdict on step {slot.step}")
        if row.grammar_masks:
            raise ProtocolError("grammar masks are not supported")
        decoding = not row.HasField("chunk")
        if decoding:
            if list(row.draft.parents) != list(range(len(row.draft.tokens))):
                raise ProtocolError("drafts must be chains")
            tokens = [slot.last_token, *(row.draft.tokens or slot.draft[: row.own_draft])]
            samples = len(tokens)
            ring_is_full = slot.length + len(tokens) + self._size.width - slot.folded > self._size.ring
            fold_to = slot.length if ring_is_full else slot.folded
        else:
            tokens = list(row.chunk.tokens)
            samples, fold_to = int(not row.chunk.HasField("next_token")), slot.length + len(tokens)
        return Row(
            slot=row.slot,
            settings=slot.settings,
            tokens=tokens,
            start=slot.length,
            folded=slot.folded,
            fold_to=fold_to,
            decoding=decoding,
            samples=samples,
            next_token=row.chunk.next_token,
            next_draft_depth=row.next_draft_depth if samples else 0,
        )
