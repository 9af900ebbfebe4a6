"""Drafts that score only the leading tokens of the target's head."""

import pytest
import torch

from plait_kernels.reference.backend import ReferenceKernels
from plait_models.drafts.head import Head
from plait_models.errors import LoadError
from small_models.drafts import Eagle3, drafter
from small_models.folders import altered, put
from small_models.in_process import c_kernels, load
from small_models.targets import VOCAB, WIDTH, target

SECOND_RANK = VOCAB // 2  # its first token


def scoring(folders, tmp_path, name, size):
    return altered(folders.draft("cohere2", name), tmp_path / "d", config=put("scored_vocab_size", size))


@pytest.mark.parametrize("name", ["medusa-v1", "medusa-v2", "eagle", "eagle-cohere"])
@pytest.mark.parametrize(
    ("size", "shards", "tokens"),
    [
        (21, 1, range(21)),
        (VOCAB + 5, 1, range(VOCAB)),
        (50, 2, range(50)),
        (SECOND_RANK, 2, range(SECOND_RANK + 1)),
        (1, 2, [0, SECOND_RANK]),
    ],
)
def test_the_leading_tokens_keep_their_logits_and_every_rank_keeps_one(
    folders, tmp_path, check_logits, name, size, shards, tokens
):
    folder, oracle = scoring(folders, tmp_path, name, size), drafter("cohere2", name)
    check_logits(folders.target("cohere2"), folder, oracle, shards=shards, tokens=list(tokens))


def test_the_callers_size_overrides_the_configs(folders, tmp_path, check_logits):
    folder, oracle = scoring(folders, tmp_path, "medusa-v2", 5), drafter("cohere2", "medusa-v2")
    check_logits(folders.target("cohere2"), folder, oracle, tokens=list(range(40)), vocab_size=40)


@pytest.mark.parametrize(("tokens", "kept"), [(torch.arange(VOCAB), 9), (torch.arange(0, VOCAB, 2), VOCAB)])
def test_only_a_head_for_the_whole_vocabulary_is_cut(folders, tmp_path, check_logits, tokens, kept):
    oracle = Eagle3(target("cohere2"), "original", tokens=tokens)
    folder = oracle.save(tmp_path / "d")
    check_logits(folders.target("cohere2"), folder, oracle, tokens=tokens[:kept].tolist(), vocab_size=9)


@pytest.mark.parametrize("name", ["medusa-v2", "eagle", "eagle-cohere"])
@pytest.mark.parametrize("kernels", [c_kernels, lambda: ReferenceKernels(torch.device("cpu"))], ids=["c", "reference"])
def test_the_slice_is_the_memory_of_the_targets_head(folders, tmp_path, name, kernels):
    models = load(folders.target("cohere2"), scoring(folders, tmp_path, name, 21), kernels=kernels())
    matrix = models.drafter.head.matrix
    assert (matrix.outputs, matrix.data.data_ptr()) == (21, models.target.lm_head.matrix.data.data_ptr())


def test_the_slice_is_the_memory_of_the_targets_head_on_the_triton_kernels(folders, triton_kernels):
    table = load(folders.target("cohere2"), kernels=triton_kernels()).target.lm_head
    head, hidden = Head.whole(table, 1.0, 21), torch.randn(2, WIDTH, device=table.kernels.device)
    assert head.matrix.data.data_ptr() == table.matrix.data.data_ptr()
    torch.testing.assert_close(head.logits(hidden), table.logits(hidden)[:, :21])


@pytest.mark.parametrize("size", [0, "half"])
def test_a_bad_size_is_refused(folders, tmp_path, size):
    with pytest.raises(LoadError, match=f"scored_vocab_size is {size!r}"):
        load(folders.target("cohere2"), scoring(folders, tmp_path, "medusa-v2", size))
