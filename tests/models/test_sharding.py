import pytest

from plait_models.errors import LoadError
from plait_models.sharding import Ranks


@pytest.mark.parametrize(("heads", "groups", "size"), [(9, 3, 2), (12, 3, 4), (12, 4, 6), (8, 1, 4), (32, 8, 8)])
def test_ranks_hold_every_head_once_and_each_with_its_own_group(heads, groups, size):
    held = []
    for rank in range(size):
        share = Ranks(rank, size).share_heads(heads, groups, "attention")
        run = len(share.heads) // len(share.groups)
        held += [(head, share.groups[index // run]) for index, head in enumerate(share.heads)]
    assert held == [(head, head // (heads // groups)) for head in range(heads)]


def test_an_impossible_shard_count_names_the_possible_ones():
    with pytest.raises(LoadError, match="--num-shard must divide 4 or be at most 2"):
        Ranks(0, 3).share_heads(4, 2, "attention")
