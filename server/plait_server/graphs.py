"""Runs small steps as CUDA graphs: one for each padded shape, fed through its own input buffer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from plait_kernels.batch import Prefill
from plait_server.inputs import Shape, pack
from plait_server.pools import PoolSize
from plait_server.sequences import Row
from plait_server.transfer import upload

PROMPT_STEP_TOKENS = 32, 64, 128, 256, 384, 512, 768, 1024  # in longer steps the device outlasts the launches
_ROWS_BESIDE_A_PROMPT = 32

Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]  # records the work; the result replays it


class CudaCapture:
    """The graphs share their working memory, as only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        work()  # compiles the kernels and sets up cuBLAS and NCCL, none of which may happen in a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):  # NCCL has a watchdog thread
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def trunk_of(shape: Shape) -> Shape:
    """The part of a step that a graph can hold when the sampling needs the host."""
    return replace(shape, drafting_rows=0, draft_depth=0, filtered=False, trunk=True)


class StepGraphs:
    """To keep the graphs few, a draft model runs at full depth or not at all, and with `trees` chains run as trees.

    For the same reason, a graph with a prompt has only one, beside rows without drafts, and always filters.
    """

    def __init__(self, size: PoolSize, draft_depth: int, *, trees: bool, adapted: bool) -> None:
        self._draft_depth, self._trees, self._adapted = draft_depth, trees, adapted
        self._row_counts = [*(n for n in (1, 2, 4, 8, *range(16, size.slots, 16)) if n < size.slots), size.slots]
        self._widths = sorted({1, *(-(-size.width // part) for part in (1, 2, 4))})
        self._rows_beside = sorted({0, min(size.slots - 1, _ROWS_BESIDE_A_PROMPT)})
        self._graphs: dict[Shape, tuple[Tensor, Work]] = {}

    def capture_all(
        self, compute: Callable[[Tensor, Shape], Tensor], capture: Capture, device: torch.device, *, samples: bool
    ) -> None:
        """Every shape that `pad` gives and its trunk, largest first so that the others fit in its memory."""
        depths = sorted({0, self._draft_depth})
        shapes = [self._shape(*sizes) for sizes in product(self._row_counts, self._widths, depths, (False, True))]
        shapes += [self._with_prompt(*sizes) for sizes in product(PROMPT_STEP_TOKENS, self._rows_beside, depths)]
        shapes.sort(key=lambda shape: shape.tokens)
        for shape in dict.fromkeys(part for whole in reversed(shapes) for part in (whole, trunk_of(whole))):
            if not (samples or shape.trunk):
                continue
            buffer = pack([], shape).to(device)  # all padding, so that capturing changes no cache
            self._graphs[shape] = buffer, capture(partial(compute, buffer, shape))

    def pad(self, shape: Shape) -> Shape | None:
        """The smallest captured shape that holds this one, if any does."""
        depth = self._draft_depth if shape.draft_depth else 0
        if shape.prefills:
            tokens = next((count for count in PROMPT_STEP_TOKENS if count >= shape.tokens), None)
            beside = next((count for count in self._rows_beside if count >= shape.rows - 1), None)
            if tokens is None or beside is None or shape.width > 1 or len(shape.prefills) > 1:
                return None
            return self._with_prompt(tokens, beside, depth)
        if shape.trees and not self._trees:
            return None
        rows = next(count for count in self._row_counts if count >= shape.rows)
        width = next(width for width in self._widths if width >= shape.width)
        return self._shape(rows, width, depth, shape.filtered)

    def run(self, rows: Sequence[Row], shape: Shape) -> Tensor:
        """The result is valid until the next run."""
        buffer, replay = self._graphs[shape]
        upload(pack(rows, shape), buffer.device, into=buffer)
        return replay()

    def _shape(self, rows: int, width: int, depth: int, filtered: bool) -> Shape:
        trees = self._trees and width > 2  # it takes two guesses to branch
        return Shape(
            rows, rows * width, rows * width, rows if depth else 0, width, trees, depth, filtered, adapted=self._adapted
        )

    def _with_prompt(self, tokens: int, beside: int, depth: int) -> Shape:
        room = Prefill(offset=beside, length=tokens, slot=-1, start=-1)
        return replace(self._shape(beside + 1, 1, depth, filtered=True), tokens=tokens, prefills=(room,))
