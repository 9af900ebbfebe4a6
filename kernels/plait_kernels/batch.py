"""Where a step's tokens sit in their sequences, and the caches that hold those sequences."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

PAGE_SIZE = 16
MAX_NODES = 17  # tokens in a decode row of a batch with `lineage`


class Prefill(NamedTuple):
    """The host's copy of a prefill row.

    In a graph, `slot` and `start` are -1 and only two bounds hold: the first row's `offset` on the decode rows' tokens,
    and the sum of the lengths on the prefill rows' tokens. Any one row may have all of those, or none.
    """

    offset: int
    length: int
    slot: int
    start: int


@dataclass(frozen=True, eq=False)
class Batch:
    """A step's rows, packed end to end: decode rows first, then prefill rows. All tensors are int32.

    A decode row is a confirmed token followed by draft tokens, which may be rejected. A prefill row
    holds confirmed tokens only. A batch may be captured in a graph and replayed with other contents. Then a back end
    relies on shapes, `decode_width` and the bounds in `prefills` alone.

    Without `lineage` every decode row is a chain. With it every decode row is a tree, whose node j is the row's j-th
    token: node 0 is the root, and parents come before their children. Node j is stored at position start + j, but it
    is computed as if its ancestors alone came before it, at position start + depth. `Kernels.keep` then moves the
    accepted path into place.

    Graphs pad a batch with empty rows, and with trailing tokens that are in no row. Padding changes no
    cache. Its outputs are arbitrary, NaN included, and reach no other token.
    """

    offsets: Tensor  # [rows + 1] row r holds the tokens offsets[r] to offsets[r + 1]
    slots: Tensor  # [rows]
    starts: Tensor  # [rows] position of the row's first token in its sequence
    folded: Tensor  # [rows] tokens in the Mamba state before the step; with 0 the state is fresh, and is not read
    fold_to: Tensor  # [rows] tokens in it afterwards: from folded to starts for decode rows, all for prefill rows
    token_rows: Tensor  # [tokens] the row of each token, -1 for padding
    page_table: Tensor  # [slots, pages] entries past a sequence's end are arbitrary pages
    decode_width: int  # no decode row has more tokens
    prefills: tuple[Prefill, ...]
    lineage: Tensor | None = None  # [tokens] bit j: node j is the token or its ancestor; arbitrary outside decode rows
    window_table: Tensor | None = None  # as `page_table`, for a `WindowCache`; entries before the window are arbitrary
    adapters: Tensor | None = None  # [tokens] the LoRA adapter of each, from 1; no kernel reads it

    def seen_by(self, cache: "KVCache | MambaCache") -> "Batch":
        """Kernels take the batch whose `page_table` addresses their cache."""
        return self._windowed if isinstance(cache, WindowCache) else self

    @cached_property
    def _windowed(self) -> "Batch":
        assert self.window_table is not None
        return replace(self, page_table=self.window_table)

    @property
    def rows(self) -> int:
        return self.slots.shape[0]

    @property
    def decode_rows(self) -> int:
        return self.rows - len(self.prefills)


@dataclass(frozen=True, eq=False)
class KVCache:
    """One attention layer's pages. The order within a page is the back end's own. Unwritten entries may be NaN.

    Entries are rounded to the nearest value of the pools' dtype, and what is too large for it becomes its largest.
    int8 has a scale for each token and head, which is its largest magnitude divided by 127.
    """

    keys: Tensor  # [pages, PAGE_SIZE, kv_heads, head_dim]
    values: Tensor  # [pages, PAGE_SIZE, kv_heads, head_dim]
    key_scales: Tensor | None = None  # [pages, PAGE_SIZE, kv_heads, 1] fp32, with int8 only
    value_scales: Tensor | None = None

    @property
    def parts(self) -> list["KVCache"]:
        """For what only moves entries. To that, the scales are one more cache, with heads of one dimension."""
        if self.key_scales is None or self.value_scales is None:
            return [self]
        return [type(self)(self.keys, self.values), type(self)(self.key_scales, self.value_scales)]


class WindowCache(KVCache):
    """A window layer's pages, which are numbered apart so that they can be freed sooner."""


@dataclass(frozen=True, eq=False)
class MambaCache:
    """One Mamba layer's states, and rings of the inputs that came after them. Unwritten entries may be NaN.

    Position p lives at index p modulo a ring's length. The caller keeps a decode row within the rings: the
    positions from `folded` to the row's end fit `ring`, and the row plus `taps - 1` positions fit `conv_ring`.
    A prefill row has `folded == starts`, goes straight into the state, and writes only the conv ring.

    A DeltaNet layer has the same cache, with its u in `x` and its k in `b`. An entry's u depends only on its
    ancestors, so it stays valid whichever path is accepted.
    """

    state: Tensor  # [slots, heads, head_dim, state_size] the order within a head is the back end's own
    x: Tensor  # [slots, ring, heads, head_dim] after the convolution
    b: Tensor  # [slots, ring, groups, state_size] after the convolution
    dt: Tensor  # [slots, ring, heads] fp32, after the softplus
    conv: Tensor  # [slots, conv_ring, channels] before the convolution
