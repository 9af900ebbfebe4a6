"""`--quantize int4`: which matrices get which format, and that the rest of the server works with them."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers

from plait_kernels.quantization import INT8_FORMAT, WeightFormat, quantize
from plait_kernels.reference.backend import ReferenceKernels
from plait_models.adapters import Adapter
from plait_models.int4 import guess_importance
from plait_models.sharding import Ranks
from plait_router.generation import Request
from small_models.adapters import ADAPTERS
from small_models.folders import altered
from small_models.in_process import Joined, generate, load, tokens_of
from small_models.targets import PROMPTS, RELATIVES, TARGETS, build
from small_models.thread_ranks import thread_ranks

REFERENCE = ReferenceKernels(torch.device("cpu"))
INT4, FINE_INT4 = WeightFormat("int4", 32), WeightFormat("int4", 16)
# Two shards get whole groups, and an MLP has more rows than are sampled.
WHOLE_GROUPS = dict(hidden_size=64, intermediate_size=192, shared_intermediate_size=64, head_dim=16, mamba_n_heads=8)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    @functools.cache
    def folder(name):
        kind, fields = (TARGETS | RELATIVES)[name]
        known = transformers.AutoConfig.for_model(kind).to_dict()
        model = build(kind, **fields | {key: size for key, size in WHOLE_GROUPS.items() if key in known})
        model.save_pretrained(path := tmp_path_factory.mktemp(name))
        return path

    return folder


def test_a_hybrid_keeps_q_k_and_v_in_int8_and_its_routers_whole(wide):
    target = load(wide("hybrid"), scheme="int4").target
    mamba, attention, _ = (layer.mixer for layer in target.layers)
    feed_forward = target.layers[0].feed_forward
    bulk = [mamba.in_proj.matrix, mamba.out.matrix, attention.out.matrix, target.lm_head.matrix]
    bulk += [*vars(feed_forward.mlp).values(), *vars(feed_forward.experts.stack).values()]
    assert {matrix.format for matrix in bulk} == {INT4}
    assert attention.qkv.matrix.format == INT8_FORMAT
    assert feed_forward.experts.router.format is None


@pytest.mark.parametrize(
    ("name", "layer", "want"), [("granite", 0, FINE_INT4), ("qwen3.5", 1, INT8_FORMAT), ("nemotron", 2, INT8_FORMAT)]
)
def test_q_k_and_v_get_int8_only_in_hybrids(wide, name, layer, want):
    assert load(wide(name), scheme="int4").target.layers[layer].mixer.qkv.matrix.format == want


def test_a_shard_whose_slice_cuts_a_group_gets_int8(wide):
    layer = load(wide("hybrid"), scheme="int4", ranks=Ranks(1, 4)).target.layers[0]
    assert (layer.feed_forward.mlp.gate_up.format, layer.feed_forward.mlp.down.format) == (INT4, INT8_FORMAT)


def test_a_column_that_is_small_in_v_is_spared_in_q_too(wide, tmp_path):
    def shrink(stored):
        stored["model.layers.0.self_attn.v_proj.weight"][:, 5] /= 10

    folder = altered(wide("granite"), tmp_path / "m", tensors=shrink)
    layers = (load(folder, kernels=REFERENCE, scheme=scheme).target.layers[0] for scheme in ("int4", None))
    rounded, exact = (layer.mixer.qkv.matrix.data[:64] for layer in layers)
    errors = (rounded - exact).square().mean(0)
    assert errors[5] < 0.4 * errors.median()


def test_columns_of_zeros_do_not_upset_the_rounding():
    weight = torch.randn(2, 40, 64, generator=torch.Generator().manual_seed(0))
    weight[0, :, 3] = 0
    weight[1, :, 10:] = 0
    rounded = quantize(weight, "int4", guess_importance(weight)[:, 0]).widen()
    assert (rounded - weight).norm() < 0.1 * weight.norm()


@pytest.mark.parametrize("name", ["hybrid", "granite"])
def test_two_shards_have_the_weights_of_one(wide, name):
    def logprobs(ranks):
        models = load(wide(name), kernels=REFERENCE, ranks=ranks, scheme="int4")
        (update,) = generate(models, [Request(PROMPTS[3], 1, prompt_logprobs=0)])
        return [each.chosen for each in update.prompt_logprobs]

    with ThreadPoolExecutor(2) as pool:
        got, _ = pool.map(logprobs, thread_ranks(2))
    assert got == pytest.approx(logprobs(Ranks()), abs=2e-4)


def test_the_c_kernels_give_the_references_tokens_with_adapters_drafts_and_the_cache(wide, tmp_path):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(wide("hybrid"))
    torch.manual_seed(0)
    peft.get_peft_model(model, peft.LoraConfig(**ADAPTERS["some"], init_lora_weights=False)).save_pretrained(tmp_path)

    def models(kernels):
        return load(wide("hybrid"), kernels=kernels, scheme="int4", adapters=[Adapter("some", tmp_path)])

    def two_turns(server):
        firsts = [Request(PROMPTS[3] * 2, 12, adapter=adapter) for adapter in (0, 1)]
        answers = tokens_of(server.generate(*firsts))
        seconds = [replace(each, prompt=(*each.prompt, *own, 7)) for each, own in zip(firsts, answers, strict=True)]
        return server.generate(*seconds)

    want = tokens_of(two_turns(Joined(models(REFERENCE))))
    assert want[0] != want[1]
    got = two_turns(Joined(models(None), draft_size=3, prefix_cache=True))
    assert tokens_of(got) == want
    assert all(update.usage.cached_tokens for update in got)
