"""Questions that kernels ask of a lineage, the bitmask of a node and its ancestors.

Nodes count from their row's first token, so the confirmed tokens before it are the nodes -1, -2 and so on.
"""

import triton
import triton.language as tl


@triton.jit
def count_nodes(lineage):
    """The number of set bits. libdevice has this, but the interpreter cannot call it."""
    pairs = lineage - ((lineage >> 1) & 0x55555555)
    fours = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    eights = (fours + (fours >> 4)) & 0x0F0F0F0F
    return (eights + (eights >> 8) + (eights >> 16)) & 0xFF  # a lineage fits three bytes


@triton.jit
def from_node(lineage, node):
    """The bits from `node` up, with its own as bit 0."""
    return lineage >> tl.minimum(tl.maximum(node, 0), 31)


@triton.jit
def before_node(lineage, node):
    return lineage & ((1 << tl.maximum(node, 0)) - 1)


@triton.jit
def descends(lineage, node):
    """Whether `node` is the lineage's own or an ancestor."""
    return (node < 0) | (from_node(lineage, node) & 1 == 1)


@triton.jit
def parent(lineage, node):
    """The node before one of the lineage's nodes. A float's exponent finds the highest bit."""
    exponent = before_node(lineage, node).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return tl.where(node > 0, exponent - 127, node - 1)
