"""Runs one step: the model over all rows, a sample at every draft position, then the next drafts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, Batch
from plait_kernels.operands import Attention
from plait_models.checkpoint import DraftModel
from plait_models.decoder import Decoder, Layer
from plait_models.drafts.eagle import Eagle
from plait_proto import shard_pb2 as pb
from plait_server.copying import Copier
from plait_server.drafting import Drafter, depth_of
from plait_server.graphs import Capture, StepGraphs, trunk_of
from plait_server.inputs import Inputs, Shape, pack, shape_of, unpack
from plait_server.pipeline import Link
from plait_server.pools import PoolSize, allocate
from plait_server.sampler import sample
from plait_server.scoring import score_prompt, score_samples
from plait_server.sequences import Row, Sequences
from plait_server.shaping import shaped_logits
from plait_server.trees import comb


@dataclass(frozen=True)
class Models:
    target: Decoder
    drafter: DraftModel | None = None
    watcher: Callable[[Batch, Tensor], None] | None = None  # sees the target's last states; may be captured in a graph
    later_taps: tuple[int, ...] = ()  # those of the draft model on a later stage

    @property
    def taps(self) -> tuple[int, ...]:
        return self.drafter.taps if isinstance(self.drafter, Eagle) else self.later_taps

    @property
    def layers(self) -> list[Layer]:
        """All that need a cache: the target's, then EAGLE's, which use the same page numbers."""
        return [*self.target.layers, *(self.drafter.layers if isinstance(self.drafter, Eagle) else ())]

    @property
    def window(self) -> int:
        """That of the target's window layers, or 0."""
        return max(
            (layer.spec.window or 0 for layer in self.target.layers if isinstance(layer.spec, Attention)), default=0
        )

    def describe(self, size: PoolSize, prefix_cache: bool) -> pb.WarmupReply:
        return pb.WarmupReply(
            slots=size.slots,
            pages=size.pages,
            page_size=PAGE_SIZE,
            window=size.window,
            window_pages=size.window_pages,
            prefix_cache=prefix_cache and (size.checkpoints > 0 or not size.recurrent),
            checkpoints=size.checkpoints,
            lookahead=int(isinstance(self.drafter, Eagle)),
        )


class Runner:
    def __init__(self, models: Models, size: PoolSize, capture: Capture | None = None, branches: int = 1) -> None:
        """The draft model makes `branches` guesses at each depth."""
        self._target, self._watcher = models.target, models.watcher
        kernels = self._target.kernels
        self._device = kernels.device
        self.caches = allocate(models.layers, size, kernels.cache_dtype, self._device)
        own_layers = len(self._target.layers)
        self._target_caches, draft_caches = self.caches[:own_layers], self.caches[own_layers:]
        self._drafter = Drafter(models.drafter, self._target, draft_caches, branches) if models.drafter else None
        groups = 2 if size.window else 1
        self._tables = torch.zeros(groups, size.slots, size.pages_per_slot, dtype=torch.int32, device=self._device)
        self.copier = Copier(models.layers, self.caches, size.checkpoints, kernels)
        self._sequences = Sequences(size, self._target.config.vocab_size)
        self._branches, self._max_draft_size = branches, size.width - 1
        self._max_draft_depth = min(depth_of(models.drafter), self._max_draft_size)
        self._graphs = (
            StepGraphs(size, self._max_draft_depth, trees=branches > 1, adapted=self._target.adapted)
            if capture
            else None
        )
        self._taps, self._samples = models.taps, self._target.ranks.is_last
        self.link = Link(self._target, self._taps, size.slots * size.width)
        if self._graphs and capture:
            with torch.inference_mode():
                self._graphs.capture_all(self._compute, capture, self._device, samples=self._samples)

    @torch.inference_mode()
    def step(self, request: pb.StepRequest) -> pb.StepReply:
        asked, keeps, saves, entries = self._sequences.begin(request)
        if keeps:
            self.copier.keep(keeps, self._tables)
        self.copier.run(saves, request)
        if entries:
            groups, slots, indices, pages = torch.tensor(entries, dtype=torch.int32, device=self._device).T
            self._tables[groups, slots, indices] = pages
        rows = sorted(asked, key=lambda row: not row.decoding)
        results = {row.slot: pb.RowResult() for row in rows}
        shape = shape_of(rows, self._max_draft_depth)
        padded = self._graphs.pad(shape) if self._graphs else None
        shape, graphs = padded or shape, self._graphs if padded else None
        self.link.receive(sum(len(row.tokens) for row in rows))
        if not self._samples:
            self._pass_on(request.number, rows, trunk_of(shape), graphs)
            return pb.StepReply(number=request.number)
        if any(row.shaped or row.scored or row.prompt_scoring is not None for row in rows):
            on_device = self._run_on_whole_logits(rows, shape, graphs, results)
        else:
            on_device = graphs.run(rows, shape) if graphs else self._compute(pack(rows, shape).to(self._device), shape)

        output = on_device.cpu().numpy()
        samples = iter(output[: shape.samples].tolist())
        drafts = self._drafts(rows, shape, output[shape.samples :]) if shape.draft_depth else {}
        for row in rows:
            sampled, draft = list(islice(samples, row.samples)), drafts.get(row.slot)
            self._sequences.finish(request.number, row, sampled, draft)
            results[row.slot].MergeFrom(pb.RowResult(sampled=sampled, next_draft=draft))
        return pb.StepReply(number=request.number, rows=[results[row.slot] for row in asked])

    def _pass_on(self, step: int, rows: list[Row], shape: Shape, graphs: StepGraphs | None) -> None:
        """The step of a pipeline stage before the last."""
        states = graphs.run(rows, shape) if graphs else self._compute(pack(rows, shape).to(self._device), shape)
        self.link.send(states[: sum(len(row.tokens) for row in rows), self._target.config.hidden_size :])
        for row in rows:
            self._sequences.finish(step, row, [], None)

    def _run_on_whole_logits(
        self, rows: list[Row], shape: Shape, graphs: StepGraphs | None, results: dict[int, pb.RowResult]
    ) -> Tensor:
        """`_compute` for steps with penalties, restrictions or log-probabilities. The last go into `results`."""
        target = self._target
        inputs = unpack(pack(rows, shape).to(self._device), shape, self._tables)
        if graphs:
            states, width = graphs.run(rows, trunk_of(shape)), target.config.hidden_size
            hidden, features = states[:, :width].contiguous(), states[:, width:].contiguous()
        else:
            hidden, features = self._forward(inputs)
        for row, end in zip(rows, accumulate(len(row.tokens) for row in rows), strict=True):
            if row.prompt_scoring is not None:
                scores = score_prompt(row, hidden[end - len(row.tokens) : end], row.prompt_scoring.top, target)
                results[row.slot].prompt_logprobs.extend(scores)
        if not shape.samples:
            return self._conclude(inputs, features, inputs.tokens[:0])
        logits = target.whole_logits(*inputs.at_samples(hidden))
        shaped = shaped_logits(logits, rows, inputs.sampling, target.kernels)
        sampled = target.kernels.sample(shaped, inputs.sampling)[1]
        output = self._conclude(inputs, features, sampled)
        for slot, logprobs in score_samples(rows, sampled, logits, shaped):
            results[slot].output_logprobs.append(logprobs)
        return output

    def _drafts(self, rows: list[Row], shape: Shape, guesses: NDArray[np.int32]) -> dict[int, pb.Draft]:
        """By slot. Every rank has the same guesses, and so comes to the same trees."""
        tokens, probability_bits = guesses.reshape(2, -1, shape.draft_depth, self._branches)
        drafting = (row for row in rows if row.next_draft_depth > 0)
        by_row = zip(drafting, tokens.tolist(), probability_bits.view(np.float32).tolist(), strict=False)
        return {
            row.slot: comb(islice(map(zip, *levels), row.next_draft_depth), self._max_draft_size)
            for row, *levels in by_row
        }

    def _compute(self, buffer: Tensor, shape: Shape) -> Tensor:
        """The samples, the guesses, and the bits of their probabilities.

        Nothing here waits for the device, so a graph can hold all of it.
        """
        inputs, target = unpack(buffer, shape, self._tables), self._target
        hidden, features = self._forward(inputs)
        if shape.trunk:
            return torch.cat([hidden, features], dim=1)
        sampled = inputs.tokens[:0]
        if shape.samples:
            logits = target.logits(*inputs.at_samples(hidden))
            sampled = sample(logits, target.lm_head, inputs.sampling, filtered=shape.filtered)
        return self._conclude(inputs, features, sampled)

    def _forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        received = self.link.received(inputs.shape.tokens)
        hidden, features = self._target.forward_tapped(
            inputs.tokens, inputs.batch, self._target_caches, self._taps, received
        )
        if self._watcher:
            self._watcher(inputs.batch, hidden)
        return hidden, features

    def _conclude(self, inputs: Inputs, features: Tensor, sampled: Tensor) -> Tensor:
        """Keep each row's accepted path in the caches, and draft from its end."""
        target, drafter, batch, shape = self._target, self._drafter, inputs.batch, inputs.shape
        if drafter:
            features = drafter.follow(inputs, features, sampled)
        if not shape.trees and not shape.draft_depth:
            return sampled

        last = last_accepted(inputs, sampled)
        if shape.trees:
            kept = inputs.lineage.index_select(0, last[: batch.decode_rows])
            for cache in self.caches:
                target.kernels.keep(kept, batch.seen_by(cache), cache)
        if not drafter or not shape.draft_depth:
            return sampled
        tokens, probabilities = drafter.guess(inputs, features, last)
        return torch.cat([sampled, tokens.flatten(), probabilities.view(torch.int32).flatten()])


def last_accepted(inputs: Inputs, sampled: Tensor) -> Tensor:
    """[rows] the sample at the end of each row's accepted path: the router's rule, ahead of time."""
    nodes = inputs.nodes
    if inputs.shape.width == 1:
        return nodes[:, 0]
    wrong = sampled.index_select(0, inputs.parents) != inputs.tokens[: len(sampled)]
    missed = (wrong[nodes] << torch.arange(inputs.shape.width, device=nodes.device)).sum(1, keepdim=True)
    accepted = inputs.lineage[nodes] & missed <= 1  # bit 0 is the root, which is no guess
    return (nodes * accepted).amax(1)
