"""Runs one step: update the caches, run the model over all rows, sample at every draft position, then draft again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, Batch
from plait_models.decoder import Decoder, Layer, cache_specs
from plait_models.drafts.protocol import DraftModel
from plait_proto import shard_pb2 as pb
from plait_server.cache.copying import Copier
from plait_server.cache.kinds import longest_window
from plait_server.cache.pools import PoolSize, allocate
from plait_server.sampling.penalties import PenaltyTables
from plait_server.speculation.drafting import Drafter, depth_of
from plait_server.step.continuing import RowEnds
from plait_server.step.embeddings import with_embeddings
from plait_server.step.forward import ForwardPass, States
from plait_server.step.graphs import PROMPT_STEP_TOKENS, Capture, StepGraphs
from plait_server.step.inputs import Inputs, Shape, unpack, upload
from plait_server.step.packing import pack, shape_of
from plait_server.step.pipeline import Link
from plait_server.step.results import HostScores, build_results, download
from plait_server.step.rows import Rows, in_running_order
from plait_server.step.sequences import Changes, Sequences
from plait_server.step.tail import Tail


@dataclass(frozen=True)
class Models:
    target: Decoder
    drafter: DraftModel | None = None
    watcher: Callable[[Batch, Tensor], None] | None = None  # sees the target's last states; may be captured in a graph
    later_taps: tuple[int, ...] = ()  # those of the draft model on a later stage

    @property
    def taps(self) -> tuple[int, ...]:
        return self.drafter.taps if self.drafter else self.later_taps

    @property
    def layers(self) -> list[Layer]:
        """The target's, then the drafter's, whose caches use the same page numbers."""
        return [*self.target.layers, *(self.drafter.layers if self.drafter else ())]

    @property
    def window(self) -> int:
        """That of the target's window layers, or 0."""
        return longest_window(self.target.layers)

    def describe(self, size: PoolSize, prefix_cache: bool) -> pb.WarmupReply:
        can_resume = size.checkpoints > 0 or not size.recurrent
        return pb.WarmupReply(
            slots=size.slots,
            pages=size.pages,
            page_size=PAGE_SIZE,
            window=size.window,
            window_pages=size.window_pages,
            prefix_cache=prefix_cache and can_resume,
            checkpoints=size.checkpoints,
            lookahead=self.drafter.lookahead if self.drafter else 0,
        )


class Runner:
    """One thread launches steps and owns all state. Another may collect their results."""

    def __init__(self, models: Models, size: PoolSize, capture: Capture | None = None, branches: int = 1) -> None:
        """The draft model makes `branches` guesses at each depth."""
        target = models.target
        self._target = target
        self._device = target.kernels.device
        self._max_draft_size = size.width - 1
        self._max_draft_depth = min(depth_of(models.drafter), self._max_draft_size)
        self._branches = branches
        self._lookup = size.lookup
        self._sequences = Sequences(size, target.config.vocab_size)

        self.caches = allocate(models.layers, size, target.kernels)
        self.copier = Copier(models.layers, self.caches, size.checkpoints, target.kernels)
        tables = 2 if size.window else 1
        self._page_tables = torch.zeros(tables, size.slots, size.pages_per_slot, dtype=torch.int32, device=self._device)
        target_caches = self.caches[: len(cache_specs(target.layers))]
        draft_caches = self.caches[len(target_caches) :]

        graphed_tokens = max(size.slots * size.width, PROMPT_STEP_TOKENS[-1])
        self.link = Link(target, models.taps, graphed_tokens)
        self._forward = ForwardPass(target, target_caches, link=self.link, taps=models.taps, watcher=models.watcher)
        self._row_ends = RowEnds(size.slots, self._max_draft_depth, branches, self._device)
        self._penalties = PenaltyTables(size.slots, target.config.vocab_size, self._device)
        drafter = Drafter(models.drafter, target, draft_caches, branches) if models.drafter else None
        self._tail = Tail(target, drafter, copier=self.copier, penalties=self._penalties, row_ends=self._row_ends)
        self._has_drafter = drafter is not None
        self._graphs = self._capture_graphs(size, capture, graphed_tokens) if capture else None

    def step(self, request: pb.StepRequest) -> pb.StepReply:
        return self.launch(request)()

    @torch.inference_mode()
    def launch(self, request: pb.StepRequest) -> Callable[[], pb.StepReply]:
        """Queue the step on the device. The result waits for it, on any thread, while the next one is launched."""
        changes = self._sequences.begin(request)
        self._update_caches(changes, request)
        if room := self._target.adapter_room:
            for admission in request.admissions:
                room.activate(admission.adapter)

        rows = Rows(in_running_order(changes.rows))
        continuation = request.continuation
        budgets_branch = self._has_drafter and (self._branches > 1 or bool(continuation.tokens))
        unpadded = shape_of(rows, self._max_draft_depth, lookup=self._lookup, budgets_branch=budgets_branch)
        has_embeddings = any(row.embeddings for row in rows[rows.decoding :])  # no graph has room for them
        padded = self._graphs.pad(unpadded) if self._graphs and not has_embeddings else None
        shape = padded or unpadded
        graphs = self._graphs if padded else None

        self.link.receive(unpadded.tokens)
        if graphs and graphs.has_tail(shape) and not rows.need_host:
            output = graphs.run(rows, shape, continuation)
            host_scores = None
        else:
            inputs, states = self._run_trunk(rows, shape, continuation, graphs)
            if not self._target.ranks.is_last:
                self.link.send(states.features[: unpadded.tokens])
                return lambda: pb.StepReply(number=request.number)
            output, host_scores = self._tail.run(inputs, states, host_rows=rows if rows.need_host else ())
        return partial(self._collect, request.number, changes, rows, shape, download(output), host_scores)

    def _collect(
        self,
        number: int,
        changes: Changes,
        rows: Rows,
        shape: Shape,
        wait_for_output: Callable[[], Tensor],
        host_scores: HostScores | None,
    ) -> pb.StepReply:
        words = wait_for_output().numpy()
        limits = dict(branches=self._branches, max_draft_size=self._max_draft_size)
        results = build_results(rows, shape, words, host_scores, **limits)
        self._sequences.report(rows, results)
        by_slot = dict(zip(rows.slots.tolist(), results, strict=True))
        return pb.StepReply(number=number, rows=[by_slot[row.slot] for row in changes.rows])

    @torch.inference_mode()
    def _capture_graphs(self, size: PoolSize, capture: Capture, tokens: int) -> StepGraphs:
        ranks = self._target.ranks
        graphs = StepGraphs(
            size,
            self._max_draft_depth,
            trees=self._branches > 1,
            adapted=self._target.adapted,
            continues=ranks.stages == 1,
        )
        # A trunk leaves its states in one fixed place. A step of padding shows how wide they are.
        one_token = Shape(1, 1, 1, drafting_rows=0, width=1, trees=False, draft_depth=0, filtered=False)
        padding = unpack(upload(pack([], one_token), self._device), one_token, self._page_tables)
        self._graphed_states = self._forward.run(padding).like(tokens)
        graphs.capture_all(self._compute, capture, self._device, samples=ranks.is_last)
        return graphs

    def _update_caches(self, changes: Changes, request: pb.StepRequest) -> None:
        if changes.keeps:
            self.copier.keep(changes.keeps, self._page_tables)
        self.copier.run(changes.saves, request)
        if self._sequences.retracted:
            self._penalties.retract(self._sequences.retracted)
        if self._target.ranks.is_last:
            self._penalties.admit(request.admissions)
        if changes.entries:
            entries = upload(torch.tensor(changes.entries, dtype=torch.int32), self._device)
            tables, slots, indices, pages = entries.T
            self._page_tables[tables, slots, indices] = pages

    def _run_trunk(
        self, rows: Rows, shape: Shape, continuation: pb.Continuation, graphs: StepGraphs | None
    ) -> tuple[Inputs, States]:
        if graphs:
            buffer = graphs.run_trunk(rows, shape, continuation)
            return unpack(buffer, shape, self._page_tables), self._graphed_states.first(shape.tokens)
        inputs = unpack(upload(pack(rows, shape, continuation), self._device), shape, self._page_tables)
        if any(row.embeddings for row in rows[rows.decoding :]):
            inputs = with_embeddings(inputs, rows, self._target.config.hidden_size, for_drafter=self._has_drafter)
        return inputs, self._compute_trunk(inputs)

    def _compute(self, buffer: Tensor, shape: Shape) -> Tensor:
        """What a graph holds: a trunk or a tail. Nothing here waits for the device."""
        inputs = unpack(buffer, shape, self._page_tables)
        if shape.trunk:
            self._graphed_states.write(self._compute_trunk(inputs))
            return buffer
        output, _ = self._tail.run(inputs, self._graphed_states.first(shape.tokens), host_rows=())
        return output

    def _compute_trunk(self, inputs: Inputs) -> States:
        if inputs.shape.continues:
            self._row_ends.fill_in(inputs)
        return self._forward.run(inputs)
