"""Medusa heads in the original's and vLLM's layouts, by their logits."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from plait_models.checkpoint import Checkpoint
from plait_models.drafts.medusa import MedusaV2
from plait_models.errors import LoadError
from small_models.drafts import HEADS, Draft, Medusa, drafter
from small_models.folders import altered, drop, put
from small_models.in_process import load
from small_models.targets import VOCAB, WIDTH, target

MODEL = "granite"  # it divides its logits, so a head with the wrong scale shows
TOKEN_MAP = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))[:21]


class VllmMedusa(Draft):
    """`cut` stores only the rows of the output matrices that `token_map` names."""

    def __init__(self, *, depth=1, bias=False, shared=False, token_map=None, cut=False, scale=None):
        torch.manual_seed(0)
        self.model, self.scale, self.module = target(MODEL), scale or 1, nn.Module()
        self.tokens = torch.arange(VOCAB) if token_map is None else token_map
        self.module.blocks = nn.ModuleList(
            nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias) for _ in range(depth))})
            for _ in range(HEADS)
        )
        self.outputs = [torch.randn(VOCAB, WIDTH)] * HEADS if shared else list(torch.randn(HEADS, VOCAB, WIDTH))
        self.tensors = self.module.state_dict()
        for head, output in enumerate(self.outputs[: 1 if shared else HEADS]):
            self.tensors[f"lm_heads.{head}.weight"] = output[self.tokens] if cut else output.clone()
        self.config = dict(model_type="medusa", architectures=["MedusaModel"], hidden_size=WIDTH, vocab_size=VOCAB)
        self.config |= dict(num_heads=HEADS, num_hidden_layers=depth, truncated_vocab_size=len(self.tokens))
        optional = dict(medusa_fc_bias=bias, original_lm_head=shared, logit_scale=scale)
        self.config |= {name: value for name, value in optional.items() if value}
        if token_map is not None:
            self.tensors["token_map"] = token_map

    def chain_logits(self, features, tokens, size):
        chain = []
        for block, output in zip(self.module.blocks, self.outputs, strict=True):
            state = features[-1]
            for layer in block["layers"]:
                state = state + F.silu(layer(state))
            chain.append(self.scale * output @ state)
        return torch.stack(chain[:size])

    def save(self, folder):
        folder.mkdir()
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def renamed(change):
    def rename(stored):
        for name in list(stored):
            stored[change(name)] = stored.pop(name)

    return rename


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(depth=2, bias=True, scale=0.25),
        dict(shared=True),
        dict(shared=True, depth=2),
        dict(token_map=TOKEN_MAP),
        dict(token_map=TOKEN_MAP.int(), cut=True),
        dict(token_map=TOKEN_MAP, cut=True, shared=True),
    ],
    ids="-".join,
)
def test_vllms_heads_give_the_logits_of_a_plain_version(folders, tmp_path, check_logits, options, shards):
    oracle = VllmMedusa(**options)
    check_logits(folders.target(MODEL), oracle.save(tmp_path / "d"), oracle, shards=shards)


@pytest.mark.parametrize(
    ("options", "change"),
    [
        (dict(token_map=TOKEN_MAP), dict(tensors=renamed(lambda name: f"medusa_heads.{name}"))),
        (dict(token_map=TOKEN_MAP), dict(tensors=renamed(lambda name: "medusa_heads." * ("." in name) + name))),
        (dict(shared=True), dict(tensors=renamed(lambda name: name.replace("lm_heads.0", "lm_head")))),
        (dict(shared=True), dict(tensors=put("lm_heads.1.weight", torch.ones(VOCAB, WIDTH)))),
        (dict(bias=True), dict(config=drop("medusa_fc_bias"))),
        ({}, dict(tensors=put("token_map", TOKEN_MAP), config=drop("truncated_vocab_size"))),
    ],
)
def test_other_spellings_of_vllms_heads_give_the_same_logits(folders, tmp_path, check_logits, options, change):
    oracle = VllmMedusa(**options)
    check_logits(folders.target(MODEL), altered(oracle.save(tmp_path / "a"), tmp_path / "b", **change), oracle)


@pytest.mark.parametrize("token_map", [None, TOKEN_MAP], ids=["whole", "truncated"])
@pytest.mark.parametrize("stored", [True, False])
def test_original_lm_head_is_the_targets_own_if_absent_or_equal(folders, tmp_path, check_logits, token_map, stored):
    oracle, head = VllmMedusa(shared=True, token_map=token_map), target(MODEL).lm_head.weight.data
    oracle.outputs = [head] * HEADS
    change = put("lm_heads.0.weight", head) if stored else drop("lm_heads.0.weight")
    folder = altered(oracle.save(tmp_path / "a"), tmp_path / "b", tensors=change)
    check_logits(folders.target(MODEL), folder, oracle)
    models = load(folders.target(MODEL), folder)
    assert isinstance(models.drafter, MedusaV2)
    assert (models.drafter.head.matrix is models.target.lm_head.matrix) == (token_map is None)


@pytest.mark.parametrize("options", [{}, dict(token_map=TOKEN_MAP, shared=True)], ids="-".join)
def test_random_weights_need_only_vllms_config(folders, tmp_path, options):
    oracle = VllmMedusa(**options)
    (oracle.save(tmp_path / "d") / "model.safetensors").unlink()
    draft = Checkpoint.open(tmp_path / "d").load_draft(load(folders.target(MODEL)).target, random_weights=True)
    assert draft.logits(torch.ones(2, WIDTH)).shape == (2, HEADS, len(oracle.tokens))


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old-pickle"])
@pytest.mark.parametrize(("version", "depth"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_the_original_pickle_gives_the_logits_of_a_plain_version(
    folders, tmp_path, check_logits, version, depth, zipped
):
    """The original's deeper heads repeat one block, so their tensors share memory in the file."""
    torch.manual_seed(0)
    oracle = Medusa(target(MODEL), version)
    oracle.module = nn.ModuleList(nn.Sequential(*[head[0]] * depth, *head[2:]) for head in oracle.module)
    torch.save(oracle.module.state_dict(), tmp_path / "medusa_lm_head.pt", _use_new_zipfile_serialization=zipped)
    (tmp_path / "config.json").write_text(json.dumps(dict(medusa_num_heads=2, medusa_num_layers=depth)))
    drafts = check_logits(folders.target(MODEL), tmp_path, oracle, shards=1 + zipped)
    assert drafts[0].heads == HEADS


def test_the_original_names_load_under_vllms_config(folders, tmp_path, check_logits):
    def respell(config):
        config.clear()
        config.update(model_type="medusa", num_heads=HEADS, num_hidden_layers=2, logit_scale=0.5)

    folder = altered(folders.draft(MODEL, "medusa-v1"), tmp_path / "d", config=respell)
    check_logits(folders.target(MODEL), folder, drafter(MODEL, "medusa-v1"))


@pytest.mark.parametrize("name", ["medusa-v1", "medusa-v2"])
def test_a_whole_model_with_heads_is_both_a_target_and_a_draft(folders, tmp_path, check_logits, name):
    oracle, heads = drafter("llama", name), load_file(folders.draft("llama", name) / "medusa_lm_head.safetensors")
    whole = altered(
        folders.target("llama"),
        tmp_path / "m",
        tensors=lambda stored: stored.update({f"medusa_head.{key}": tensor for key, tensor in heads.items()}),
        config=lambda config: config.update(medusa_num_heads=HEADS, medusa_num_layers=oracle.depth),
    )
    check_logits(whole, whole, oracle)


@pytest.mark.parametrize("name", ["medusa-v1", "medusa-v2"])
def test_fewer_heads_give_the_leading_logits(folders, name):
    medusa, hidden = load(folders.target(MODEL), folders.draft(MODEL, name)).drafter, torch.randn(3, WIDTH)
    want = drafter(MODEL, name).logits(hidden)
    for heads in 1, 3, None:
        torch.testing.assert_close(medusa.logits(hidden, heads), want[:, :heads], atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, dict(tensors=drop("lm_heads.0.weight")), "tensor lm_heads.0.weight is missing"),
        ({}, dict(tensors=drop("blocks.3.layers.0.weight")), "tensor blocks.3.layers.0.weight is missing"),
        ({}, dict(tensors=renamed(lambda name: f"x.{name}")), "neither the tensor 0.0.linear.weight nor blocks"),
        ({}, dict(config=put("medusa_fc_bias", True)), "tensor blocks.0.layers.0.bias is missing"),
        ({}, dict(config=put("vocab_size", 70)), "its vocabulary size is 70, but the target's is 67"),
        ({}, dict(tensors=put("blocks.0.layers.0.weight", torch.eye(5))), "its hidden size is 5, but the target's"),
        ({}, dict(config=put("truncated_vocab_size", 21)), "tensor token_map is missing"),
        (dict(depth=2), dict(config=put("num_hidden_layers", 1)), "unexpected tensor blocks.0.layers.1.weight"),
        (dict(token_map=TOKEN_MAP), dict(tensors=put("token_map", TOKEN_MAP + VOCAB)), "tokens are 0 to 66"),
        (dict(token_map=TOKEN_MAP), dict(tensors=put("token_map", TOKEN_MAP // VOCAB)), "token 0 more than once"),
        (dict(token_map=TOKEN_MAP), dict(config=put("truncated_vocab_size", 9)), r"token_map has shape \[21\]"),
        (dict(token_map=TOKEN_MAP, cut=True), dict(config=drop("truncated_vocab_size")), "vocabulary size is 21"),
    ],
)
def test_heads_that_do_not_fit_are_refused_by_their_fault(folders, tmp_path, options, change, message):
    with pytest.raises(LoadError, match=message):
        load(folders.target(MODEL), altered(VllmMedusa(**options).save(tmp_path / "a"), tmp_path / "b", **change))
