"""A shard's record of its slots: it turns the router's changes into whole rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plait_proto import shard_pb2 as pb
from plait_server.penalties import Penalties
from plait_server.pools import PoolSize, pages_for
from plait_server.trees import accepted_path, is_tree, lineage_of


class ProtocolError(Exception):
    """The router sent a step that this shard cannot run."""


@dataclass
class Slot:
    settings: pb.Admission
    penalties: Penalties | None
    length: int = 0  # confirmed tokens in the caches
    folded: int = 0  # of those, the tokens in the Mamba state
    pages: int = 0  # the index after its last
    window_pages: int = 0
    last_token: int = 0  # confirmed, and not yet in the caches
    step: int = -1  # the step that `accepted` is from
    accepted: dict[int, int] = field(default_factory=dict)  # until the verdict: the sample at each node of the path
    lineage: list[int] = field(default_factory=list)  # in place of that, on a stage that does not sample
    draft: pb.Draft | None = None


@dataclass(frozen=True)
class Row:
    slot: int
    settings: pb.Admission
    tokens: list[int]
    parents: list[int]  # of a decode row's draft tokens
    lineage: list[int]  # for each sample, as in `Batch`
    start: int
    folded: int
    fold_to: int
    decoding: bool
    next_token: int  # of a prompt that goes on
    next_draft_depth: int
    penalties: Penalties | None = None
    restrictions: Sequence[pb.Restriction] = ()
    prompt_scoring: pb.Scoring | None = None

    @property
    def samples(self) -> int:
        """How many of the last tokens are sampled after."""
        return len(self.lineage)

    @property
    def branches(self) -> bool:
        """A chain's last node descends from all the others."""
        return self.decoding and self.lineage[-1].bit_count() < len(self.lineage)

    @property
    def filtered(self) -> bool:
        settings = self.settings
        return self.samples > 0 and settings.temperature > 0 and (settings.top_k > 0 or settings.top_p < 1)

    @property
    def shaped(self) -> bool:
        return self.samples > 0 and (bool(self.restrictions) or self.settings.HasField("shaping"))

    @property
    def scored(self) -> bool:
        return self.samples > 0 and self.settings.HasField("scoring")

    def path(self, sampled: Sequence[int]) -> list[int]:
        """The nodes that these samples of the row agree with."""
        return accepted_path(self.tokens[1:], self.parents, sampled) if self.parents else [0]


class Save(NamedTuple):
    slot: int
    checkpoint: int
    length: int
    folded: int


class Keep(NamedTuple):
    """A tree whose accepted path has yet to be moved into place."""

    slot: int
    start: int
    nodes: int
    path: int  # a bit a node


class Changes(NamedTuple):
    rows: list[Row]
    keeps: list[Keep]
    saves: list[Save]
    entries: list[tuple[int, int, int, int]]  # of the page tables: (1 for window layers else 0, slot, index, page)


class Sequences:
    def __init__(self, size: PoolSize, vocab_size: int) -> None:
        self._size, self._vocab_size = size, vocab_size
        self._slots: dict[int, Slot] = {}
        self._saved: dict[int, int] = {}  # each checkpoint's length

    def begin(self, step: pb.StepRequest) -> Changes:
        keeps: list[Keep] = []
        for verdict in step.verdicts:
            for at, (number, node) in enumerate(zip(verdict.slots, verdict.nodes, strict=True)):
                if (slot := self._slots[number]).lineage and slot.step == verdict.step:
                    keeps += self._learn(slot, node, verdict.tokens[at])
                else:
                    self._confirm(slot, verdict.step, node)
        saves = [self._save(save, self._slots[save.slot]) for save in step.saves]
        for number in step.released_slots:
            del self._slots[number]
        for admission in step.admissions:
            self._admit(admission)
        entries = []
        for row in step.rows:
            slot = self._slots[row.slot]
            if row.new_pages:
                first = row.first_page if row.HasField("first_page") else slot.pages
                entries += [(0, row.slot, index, page) for index, page in enumerate(row.new_pages, first)]
                slot.pages = first + len(row.new_pages)
            if row.new_window_pages:
                first = row.first_window_page
                entries += [(1, row.slot, index, page) for index, page in enumerate(row.new_window_pages, first)]
                slot.window_pages = first + len(row.new_window_pages)
        return Changes([self._expand(row, self._slots[row.slot]) for row in step.rows], keeps, saves, entries)

    def finish(self, step: int, row: Row, sampled: list[int], draft: pb.Draft | None) -> None:
        slot = self._slots[row.slot]
        # Nodes join the length with their verdict. A rejection needs no more than that: later rows overwrite the rest.
        slot.length, slot.folded = row.start + len(row.tokens) - row.samples, row.fold_to
        slot.step, slot.draft = step, draft
        if sampled:
            slot.accepted = {node: sampled[node] for node in row.path(sampled)}
        else:
            slot.lineage = row.lineage

    def _save(self, save: pb.Save, slot: Slot) -> Save:
        if slot.accepted or slot.lineage or save.length != slot.length:
            raise ProtocolError(f"slot {save.slot} has no state after exactly {save.length} confirmed tokens")
        folded, slot.folded = slot.folded, slot.length
        self._saved[save.checkpoint] = save.length
        return Save(save.slot, save.checkpoint, save.length, folded)

    def _admit(self, admission: pb.Admission) -> None:
        start, saved = admission.start, self._saved.get(admission.checkpoint) if admission.HasField("checkpoint") else 0
        if self._size.checkpoints and saved != start:
            raise ProtocolError(f"slot {admission.slot} is to start at {start}, but its checkpoint has length {saved}")
        self._slots[admission.slot] = Slot(admission, Penalties.of(admission, self._vocab_size), start, start)

    def _learn(self, slot: Slot, node: int, token: int) -> list[Keep]:
        """A stage before the last knows of a row's samples only from its verdict."""
        keep = Keep(slot.settings.slot, slot.length, len(slot.lineage), slot.lineage[node])
        slot.length, slot.last_token, slot.lineage = slot.length + keep.path.bit_count(), token, []
        return [keep] if keep.path & (keep.path + 1) else []

    def _confirm(self, slot: Slot, step: int, node: int) -> None:
        """The caches hold the path that the samples agree with and no other, so a verdict can only cut it short."""
        if step != slot.step or node not in slot.accepted:
            raise ProtocolError(f"slot {slot.settings.slot} has no node {node} in step {step} that can be accepted")
        tokens = list(slot.accepted.values())[: list(slot.accepted).index(node) + 1]
        slot.length += len(tokens)
        slot.last_token, slot.accepted = tokens[-1], {}
        if slot.penalties:
            slot.penalties.count(tokens)

    def _expand(self, row: pb.Row, slot: Slot) -> Row:
        if slot.accepted or slot.lineage:
            raise ProtocolError(f"slot {row.slot} still awaits the verdict on step {slot.step}")
        decoding = not row.HasField("chunk")
        if decoding:
            guesses, parents = self._draft_of(row, slot)
            tokens, lineage = [slot.last_token, *guesses], lineage_of(parents)
            ring_is_full = slot.length + len(tokens) + self._size.width - slot.folded > self._size.ring
            fold_to = slot.length if ring_is_full else slot.folded
        else:
            tokens, parents = list(row.chunk.tokens), []
            lineage, fold_to = [] if row.chunk.HasField("next_token") else [1], slot.length + len(tokens)
        pages = min(slot.pages, slot.window_pages) if self._size.window else slot.pages
        if pages_for(slot.length + len(tokens)) > pages:
            raise ProtocolError(f"slot {row.slot} has {pages} pages for {slot.length + len(tokens)} tokens")
        if len(row.restrictions) not in (0, len(lineage)):
            raise ProtocolError(f"slot {row.slot} has {len(row.restrictions)} restrictions for {len(lineage)} samples")
        return Row(
            slot=row.slot,
            settings=slot.settings,
            tokens=tokens,
            parents=parents,
            lineage=lineage,
            start=slot.length,
            folded=slot.folded,
            fold_to=fold_to,
            decoding=decoding,
            next_token=row.chunk.next_token,
            next_draft_depth=row.next_draft_depth if lineage else 0,
            penalties=slot.penalties,
            restrictions=row.restrictions,
            prompt_scoring=row.chunk.scoring if row.chunk.HasField("scoring") else None,
        )

    def _draft_of(self, row: pb.Row, slot: Slot) -> tuple[list[int], list[int]]:
        """The tokens to verify, and their parents."""
        if row.HasField("draft"):
            tokens, parents = list(row.draft.tokens), list(row.draft.parents)
            if len(tokens) >= self._size.width:
                raise ProtocolError(f"a draft has {len(tokens)} tokens but the limit is {self._size.width - 1}")
            if not is_tree(tokens, parents):
                raise ProtocolError(f"the draft with parents {parents} is not a tree whose siblings differ")
            return tokens, parents
        count, draft = row.own_draft, slot.draft
        if count == 0:
            return [], []
        if draft is None or not 0 < count <= len(draft.tokens):
            raise ProtocolError(f"slot {row.slot} has no draft of {count} tokens")
        return draft.tokens[:count], draft.parents[:count]
