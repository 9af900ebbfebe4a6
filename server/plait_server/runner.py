"""Runs one step: the model over all rows, a sample at every draft position, then the next drafts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from plait_kernels.batch import Batch
from plait_models.checkpoint import DraftModel
from plait_models.decoder import Decoder, Layer
from plait_models.drafts.eagle import Eagle
from plait_proto import shard_pb2 as pb
from plait_server.drafting import draft
from plait_server.graphs import Capture, StepGraphs
from plait_server.inputs import Shape, pack, shape_of, unpack
from plait_server.pools import PoolSize, allocate
from plait_server.sampler import sample
from plait_server.sequences import Row, Sequences


@dataclass(frozen=True)
class Models:
    target: Decoder
    drafter: DraftModel | None = None
    watcher: Callable[[Batch, Tensor], None] | None = None  # sees the target's last states; may be captured in a graph

    @property
    def layers(self) -> list[Layer]:
        """All that need a cache: the target's, then EAGLE's, which use the same page numbers."""
        return [*self.target.layers, *(self.drafter.layers if isinstance(self.drafter, Eagle) else ())]


class Runner:
    def __init__(self, models: Models, size: PoolSize, capture: Capture | None = None) -> None:
        self._target, self._drafter = models.target, models.drafter
        self._watcher = models.watcher
        kernels = self._target.kernels
        self._device = kernels.device
        self.caches = allocate(models.layers, size, kernels.cache_dtype, self._device)
        self._page_table = torch.zeros(size.slots, size.pages_per_slot, dtype=torch.int32, device=self._device)
        self._sequences = Sequences(size)
        self._max_draft_size = size.width - 1 if self._drafter else 0
        self._graphs = StepGraphs(self._compute, capture, size, self._device) if capture else None
        if self._graphs:
            with torch.inference_mode():
                self._graphs.capture_all(self._max_draft_size)

    @torch.inference_mode()
    def step(self, request: pb.StepRequest) -> pb.StepReply:
        asked, entries = self._sequences.begin(request)
        if entries:
            slots, indices, pages = torch.tensor(entries, dtype=torch.int32, device=self._device).T
            self._page_table[slots, indices] = pages
        rows = sorted(asked, key=lambda row: not row.decoding)
        shape, output = self._run(rows)

        samples, drafts = iter(output), iter(output[shape.samples :])
        results = {}
        for row in rows:
            sampled = list(islice(samples, row.samples))
            chain = list(islice(drafts, shape.draft_size))[: row.next_draft_depth] if row.next_draft_depth else []
            self._sequences.finish(request.number, row, sampled, chain)
            next_draft = pb.Draft(tokens=chain, parents=range(len(chain))) if chain else None
            results[row.slot] = pb.RowResult(sampled=sampled, next_draft=next_draft)
        return pb.StepReply(number=request.number, rows=[results[row.slot] for row in asked])

    def _run(self, rows: list[Row]) -> tuple[Shape, list[int]]:
        shape = shape_of(rows)
        if self._graphs and not shape.prefills:
            shape = self._graphs.pad(shape, self._max_draft_size)
            return shape, self._graphs.run(rows, shape).tolist()
        return shape, self._compute(pack(rows, shape).to(self._device), shape).tolist()

    def _compute(self, buffer: Tensor, shape: Shape) -> Tensor:
        """The samples, then the drafts. Nothing here waits for the device, so a graph can hold all of it."""
        target, depth = self._target, len(self._target.layers)
        inputs = unpack(buffer, shape, self._page_table)
        hidden = target.forward(inputs.tokens, inputs.batch, self.caches[:depth])
        if self._watcher:
            self._watcher(inputs.batch, hidden)
        sampled = inputs.tokens[:0]
        if shape.samples:
            logits = target.logits(hidden[inputs.sample_at] if shape.prefills else hidden)
            sampled = sample(logits, target.lm_head, inputs.sampling, filtered=shape.filtered)
        if self._drafter is None:
            return sampled
        return torch.cat(
            [sampled, draft(self._drafter, target, inputs, hidden, sampled, self.caches[depth:]).flatten()]
        )
