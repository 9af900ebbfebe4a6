"""Runs decode steps as CUDA graphs: one for each padded shape, fed through its own input buffer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from plait_server.inputs import Shape, pack
from plait_server.pools import PoolSize
from plait_server.sequences import Row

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


class StepGraphs:
    def __init__(
        self, compute: Callable[[Tensor, Shape], Tensor], capture: Capture, size: PoolSize, device: torch.device
    ) -> None:
        self._compute, self._capture, self._size, self._device = compute, capture, size, device
        self._row_counts = [*(n for n in (1, 2, 4, 8, *range(16, size.slots, 16)) if n < size.slots), size.slots]
        self._graphs: dict[Shape, tuple[Tensor, Work]] = {}

    def capture_all(self, draft_size: int) -> None:
        """Every shape that `pad` gives, largest first so that the others fit in its memory."""
        widths = sorted({self._size.width} if draft_size else {self._size.width, 1}, reverse=True)
        for rows, width, filtered in product(reversed(self._row_counts), widths, (True, False)):
            shape = _padded(rows, width, draft_size, filtered)
            buffer = pack([], shape).to(self._device)  # all padding, so that capturing changes no cache
            self._graphs[shape] = buffer, self._capture(partial(self._compute, buffer, shape))

    def pad(self, shape: Shape, draft_size: int) -> Shape:
        """A draft model always runs at full size, which keeps the graphs few."""
        rows = next(count for count in self._row_counts if count >= shape.rows)
        return _padded(rows, self._size.width if shape.width > 1 or draft_size else 1, draft_size, shape.filtered)

    def run(self, rows: Sequence[Row], shape: Shape) -> Tensor:
        """The result is valid until the next run."""
        buffer, replay = self._graphs[shape]
        buffer.copy_(pack(rows, shape))
        return replay()


def _padded(rows: int, width: int, draft_size: int, filtered: bool) -> Shape:
    return Shape(rows, rows * width, rows * width, rows if draft_size else 0, width, draft_size, filtered)
