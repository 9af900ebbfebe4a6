"""4-bit checkpoints give the logits of transformers on the weights that they stand for, and stay packed."""

import functools
import json
import subprocess
from dataclasses import replace

import peft
import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker

from plait_engine.checking.agreement import compare_steps
from plait_kernels.quantization import Quantized
from plait_models.adapters import Adapter
from plait_models.checkpoint import Checkpoint
from plait_models.drafts import identity
from plait_models.drafts.mtp import load_mtp
from plait_models.errors import LoadError
from plait_models.sharding import Ranks
from plait_router.generation import Request
from plait_server.checking.calls import record_calls
from plait_server.step.runner import Models
from small_models.adapters import ADAPTERS
from small_models.folders import altered, drop, put
from small_models.four_bit_checks import (
    ON_THE_C_KERNELS,
    TEXT,
    Recording,
    assert_logprobs,
    check_packed,
    logprobs_of,
    oracle_of,
    save_in_whole_groups,
)
from small_models.four_bits import Awq, Compressed, Gptq, ModelOpt, Recipe, packed_checkpoint
from small_models.in_process import Joined, c_kernels, generate, load, tokens_of
from small_models.server import PLAIT
from small_models.targets import RELATIVES, TARGETS

O_PROJ = "model.layers.0.self_attn.o_proj"
LAYOUTS = {
    "w4a16": Compressed(),
    "w4a16-zeros": Compressed("W4A16_ASYM"),
    "w4a16-by-row": Compressed("W4A16_ASYM", None),
    "nvfp4": Compressed("NVFP4"),
    "mxfp4": Compressed("MXFP4A16"),
    "modelopt": ModelOpt(),
    "modelopt-mxfp4": ModelOpt("MXFP4"),
    "awq": Awq(),
    "gptq": Gptq(),
    "gptq-v2": Gptq(version=2),
    "gptq-short-last-group": Gptq(64, symmetric=True),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda name: save_in_whole_groups(name, tmp_path_factory.mktemp("plain")))


def check(source, root, recipe, shard_counts=(1, 2)):
    return check_packed(*packed_checkpoint(source, root, recipe), shard_counts)


def slow_unless(quick, cases):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("layout", slow_unless(["w4a16-zeros", "nvfp4", "mxfp4", "awq", "gptq"], LAYOUTS))
def test_each_layout_gives_the_logits_of_its_weights_on_one_shard_and_two(plain, tmp_path, layout):
    check(plain("hybrid"), tmp_path, LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["w4a16-zeros", "nvfp4", "mxfp4", "awq", "gptq"])
@pytest.mark.parametrize("name", TARGETS | RELATIVES)
def test_every_architecture_loads_in_4_bits(plain, tmp_path, name, layout):
    check(plain(name), tmp_path, LAYOUTS[layout])


@pytest.mark.parametrize("layout", slow_unless(["nvfp4"], ["w4a16-zeros", "nvfp4"]))
def test_granites_experts_may_stay_stacked(plain, tmp_path, layout):
    check(plain("granitemoe"), tmp_path, Recipe(LAYOUTS[layout], split_experts=False))


@pytest.mark.parametrize("layout", ["w4a16-zeros", "nvfp4"])
def test_experts_may_be_stacked_by_compressed_tensors(plain, tmp_path, layout):
    apart, wide = packed_checkpoint(plain("qwen3-experts"), tmp_path, LAYOUTS[layout])

    def stack(stored):
        stacked = MoEExpertPacker.from_pretrained(apart).process(stored)
        stored.clear()
        stored.update(stacked)

    kernels = assert_logprobs(altered(apart, tmp_path / "m", tensors=stack), logprobs_of(oracle_of(wide)), shards=2)
    assert sum(len(each.shape) == 3 for each in kernels.in_4_bits) == 4


def test_act_order_is_undone_outside_experts(plain, tmp_path):
    check(plain("hybrid-dense-rope"), tmp_path, Gptq(act_order=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "packer"), [("qwen3.5", Gptq(act_order=True)), ("hybrid", Compressed("NVFP4")), ("nemotron", Awq())]
)
def test_the_triton_kernels_take_what_is_loaded(plain, tmp_path, triton_kernels, name, packer):
    folder, wide = packed_checkpoint(plain(name), tmp_path, Recipe(packer, {"in_proj_[ab]": None}))
    assert_logprobs(folder, logprobs_of(oracle_of(wide)), kernels=triton_kernels(), tolerance=1e-3)


def test_act_order_in_experts_is_refused(plain, tmp_path):
    folder, _ = packed_checkpoint(plain("granitemoe"), tmp_path, Gptq(act_order=True))
    with pytest.raises(LoadError, match=r"experts\.0\.gate_proj was quantized with act-order .* desc_act false"):
        load(folder, kernels=Recording())


def test_only_act_order_needs_the_group_index(plain, tmp_path):
    source, wide = packed_checkpoint(plain("llama"), tmp_path, Gptq())
    folder = altered(source, tmp_path / "m", tensors=drop(f"{O_PROJ}.g_idx"))
    assert_logprobs(folder, logprobs_of(oracle_of(wide)))
    scattered = altered(folder, tmp_path / "n", config=put("quantization_config", Gptq(act_order=True).config()))
    with pytest.raises(LoadError, match=r"o_proj\.g_idx is missing, but the config says desc_act"):
        load(scattered, kernels=Recording())


def test_compressed_tensors_need_the_group_index_only_if_actorder_scatters_the_groups(plain, tmp_path):
    source, _ = packed_checkpoint(plain("llama"), tmp_path, Compressed())

    def with_order(order):
        def change(config):
            for group in config["quantization_config"]["config_groups"].values():
                group["weights"]["actorder"] = order

        return altered(source, tmp_path / order, config=change)

    load(with_order("weight"), kernels=Recording())
    with pytest.raises(LoadError, match="weight_g_idx is missing, but the config says desc_act or actorder"):
        load(with_order("group"), kernels=Recording())


def test_pieces_of_a_fused_matrix_may_be_left_unquantized(plain, tmp_path):
    left = r"in_proj_[ab]|k_proj|layers\.0\.mlp\.shared_expert\.up_proj"
    check(plain("qwen3.5-experts"), tmp_path, Recipe(Compressed(), {left: None}))


def test_pieces_may_differ_in_their_groups_zeros_and_scales(plain, tmp_path):
    others = {r"k_proj|experts\.1\.": Compressed("W4A16_ASYM", 16), "v_proj": Compressed("W4A16", None)}
    kernels = check(plain("granitemoe"), tmp_path, Recipe(Compressed(), others))
    assert len(kernels.in_4_bits) == 2 * 4  # still one matrix for each fused projection


def test_experts_of_different_formats_are_widened_with_a_warning(plain, tmp_path, caplog):
    folder, wide = packed_checkpoint(plain("granitemoe"), tmp_path, Recipe(Compressed(), {r"0\..*experts\.1\.": None}))
    assert_logprobs(folder, logprobs_of(oracle_of(wide)))
    assert "the experts of model.layers.0.block_sparse_moe differ in their formats" in caplog.text


def test_modelopt_may_mix_fp8_and_nvfp4_and_name_them_only_in_its_own_file(plain, tmp_path):
    others = {"in_proj_[ab]": None, "_attn": ModelOpt("FP8")}
    layers = {"model.layers.0.mlp.up_proj": {"quant_algo": "W4A16_NVFP4"}, O_PROJ: {"quant_algo": "FP8"}}
    named = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    recipe = Recipe(ModelOpt(), {"conv1d": None} | others, {"quant_method": "modelopt", **named})
    kernels = check(plain("qwen3.5"), tmp_path, recipe, shard_counts=[1])
    assert sum(isinstance(each, Quantized) and each.format.kind == "fp8" for each in kernels.packed) == 2 * 2 + 3

    folder = altered(tmp_path / "packed", tmp_path / "m", config=drop("quantization_config"))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": named}))
    assert_logprobs(folder, logprobs_of(oracle_of(tmp_path / "wide")), shards=2)


@pytest.mark.parametrize(
    ("packer", "file", "settings"),
    [
        (Gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        (Awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_checkpoints_have_a_config_apart_and_biases_of_zero(plain, tmp_path, packer, file, settings):
    source, wide = packed_checkpoint(plain("llama"), tmp_path, packer)
    zero_bias = put(f"{O_PROJ}.bias", torch.zeros(64))
    folder = altered(source, tmp_path / "m", tensors=zero_bias, config=drop("quantization_config"))
    with pytest.raises(LoadError, match=r"q_proj\.qweight, but no quantization_config in config\.json names"):
        load(folder, kernels=Recording())
    (folder / file).write_text(json.dumps(settings))
    assert_logprobs(folder, logprobs_of(oracle_of(wide)))


def test_a_gptq_zero_of_0_survives_being_stored_less_one(plain, tmp_path):
    def positive_rows(stored):
        stored[f"{O_PROJ}.weight"][::3].abs_()

    kernels = check(altered(plain("llama"), tmp_path / "m", tensors=positive_rows), tmp_path, Gptq(), [1])
    assert any((each.zeros == 0).any() for each in kernels.in_4_bits)


def test_zeros_that_are_all_8_are_dropped_and_groups_stay_as_large_as_they_can(plain, tmp_path):
    folder, _ = packed_checkpoint(plain("llama"), tmp_path, Gptq(-1, symmetric=True))
    load(folder, kernels=(kernels := Recording()))
    assert {(each.shape[-1], each.format.group, each.zeros) for each in kernels.in_4_bits} == {
        (64, 64, None),
        (96, 32, None),
    }


@pytest.mark.parametrize("layout", ["modelopt", "w4a16-zeros"])
def test_the_embedding_and_the_head_stay_packed_under_a_draft_that_shares_them(plain, tmp_path, layout):
    check(plain("llama"), tmp_path, Recipe(LAYOUTS[layout], {"lm_head|embed_tokens": LAYOUTS[layout]}))
    target = load(tmp_path / "packed").target
    target.screen_head()
    (medusa := tmp_path / "medusa").mkdir()
    (medusa / "config.json").write_text(json.dumps({"medusa_num_heads": 2, "medusa_num_layers": 1, "version": "2"}))
    draft = Checkpoint.open(medusa).load_draft(target, random_weights=True, vocab_size=40)
    assert draft.head.matrix.data is target.lm_head.matrix.data
    drafted, alone = (generate(Models(target, each), [Request(TEXT, 16)], draft_size=2) for each in (draft, None))
    assert tokens_of(drafted) == tokens_of(alone) and drafted[0].usage.rejected_draft_tokens > 0


def test_a_router_may_be_quantized(plain, tmp_path):
    packer = Gptq(act_order=True)
    recipe = Recipe(packer, {r"mlp\.gate\.weight|shared_expert_gate": packer, r"\.experts\.": None})
    folder, wide = packed_checkpoint(plain("qwen3.5-experts"), tmp_path, recipe)
    assert_logprobs(folder, logprobs_of(oracle_of(wide)))


def test_quantize_rounds_only_what_the_checkpoint_left(plain, tmp_path):
    folder, _ = packed_checkpoint(plain("llama"), tmp_path, Awq())
    load(folder, kernels=(alone := Recording()))
    load(folder, kernels=(on_top := Recording()), scheme="int8")
    assert [each.format.kind for each in on_top.packed] == ["int8"] * 2 + ["int4"] * 8
    assert all(torch.equal(a.widen(), b.widen()) for a, b in zip(alone.in_4_bits, on_top.in_4_bits, strict=True))


def test_a_split_between_groups_of_16_is_refused_with_the_way_out(plain, tmp_path):
    folder, _ = packed_checkpoint(plain("llama"), tmp_path, Compressed())
    with pytest.raises(LoadError, match=r"down_proj\.weight would give a shard its inputs 24 to 48 of 96.*--num-shard"):
        load(folder, kernels=Recording(), ranks=Ranks(1, 4))


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("w4a16", drop(f"{O_PROJ}.weight_scale"), "weight_scale is missing"),
        ("w4a16", put(f"{O_PROJ}.weight_scale", torch.ones(64, 3)), "has 3 scales for 64 inputs"),
        ("w4a16", put(f"{O_PROJ}.weight_packed", torch.ones(64, 16).int()), r"_packed packs .*\[64, 128\], but"),
        ("w4a16", put(f"{O_PROJ}.weight", torch.ones(64, 64)), "has both .*weight and .*weight_packed"),
        ("w4a16-zeros", drop(f"{O_PROJ}.weight_zero_point"), "weight_zero_point is missing"),
        ("nvfp4", drop(f"{O_PROJ}.weight_global_scale"), "weight_global_scale is missing"),
        ("nvfp4", put(f"{O_PROJ}.weight_scale", torch.ones(64, 4)), "is torch.float32, but torch.float8_e4m3fn"),
        ("modelopt", put(f"{O_PROJ}.pre_quant_scale", torch.ones(64)), "unexpected tensor .*pre_quant_scale"),
        ("modelopt", drop(f"{O_PROJ}.weight_scale"), "packed as by ModelOpt, so its weight_scale .* is missing"),
        ("modelopt", drop(f"{O_PROJ}.weight_scale_2"), "packed as by ModelOpt, so its .*weight_scale_2 is missing"),
        ("gptq", put(f"{O_PROJ}.g_idx", torch.arange(64).int()), "names groups that are not among its 2"),
        ("gptq", put(f"{O_PROJ}.bias", torch.ones(64)), r"unexpected tensor .*o_proj\.bias"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(plain, tmp_path, layout, change, message):
    source, _ = packed_checkpoint(plain("llama"), tmp_path, Recipe(LAYOUTS[layout], {"mlp|[qkv]_proj": None}))
    with pytest.raises(LoadError, match=message):
        load(altered(source, tmp_path / "m", tensors=change), kernels=Recording())


@pytest.mark.parametrize("layout", slow_unless(["w4a16-zeros", "modelopt"], LAYOUTS))
def test_random_weights_take_the_formats_that_the_config_names(plain, tmp_path, layout):
    folder, _ = packed_checkpoint(plain("hybrid"), tmp_path, LAYOUTS[layout])

    def formats(**options):
        load(folder, kernels=(kernels := Recording()), ranks=Ranks(1, 2), **options)
        return [(each.shape, each.format, each.zeros is None) for each in kernels.in_4_bits], kernels

    random, kernels = formats(random_weights=True)
    assert random == formats()[0]
    assert all(0.01 < each.widen().std() < 0.04 for each in kernels.in_4_bits)


def test_an_adapter_adds_to_packed_weights_what_peft_adds_to_wide_ones(plain, tmp_path):
    recipe = Recipe(Gptq(act_order=True), {"k_proj|up_proj": None})
    folder, wide = packed_checkpoint(plain("granite"), tmp_path, recipe)
    adapted = peft.get_peft_model(oracle_of(wide), peft.LoraConfig(target_modules=".*_proj", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    want = logprobs_of(adapted)
    options = dict(adapters=[Adapter("lora", tmp_path / "lora")], adapter=1)
    assert (want - logprobs_of(oracle_of(wide))).abs().max() > 10 * ON_THE_C_KERNELS
    assert_logprobs(folder, want, shards=2, **options)
    assert_logprobs(folder, want, kernels=c_kernels(), tolerance=ON_THE_C_KERNELS, **options)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "w4a16"])  # no lookup guesses its answer
def test_each_layout_keeps_pefts_tokens_with_accepted_drafts_and_the_prefix_cache(plain, tmp_path, layout):
    folder, wide = packed_checkpoint(plain("hybrid"), tmp_path, LAYOUTS[layout])
    torch.manual_seed(0)
    adapted = peft.get_peft_model(oracle_of(wide), peft.LoraConfig(**ADAPTERS["some"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    options = dict(adapters=[Adapter("lora", tmp_path / "lora")])
    assert_logprobs(folder, logprobs_of(adapted), shards=2, adapter=1, **options)

    server = Joined(load(folder, **options), draft_size=3, prefix_cache=True)
    (first,) = server.generate(Request(TEXT, 8, adapter=1))
    history = *TEXT, *first.token_ids, 7
    (again,) = server.generate(Request(history, 48, adapter=1))
    assert again.usage.cached_tokens > 0 and again.usage.accepted_draft_tokens > 0
    with torch.no_grad():
        logits = adapted(torch.tensor([[*history, *again.token_ids[:-1]]]), use_cache=False).logits[0, -48:]
    assert logits.argmax(1).tolist() == list(again.token_ids)


def test_a_packed_mtp_head_and_the_prefix_cache_keep_the_tokens(plain, tmp_path):
    def add_head(stored):
        layer = {name.partition("layers.1.")[2]: tensor for name, tensor in stored.items() if "layers.1." in name}
        stored.update({f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()})
        stored.update({f"mtp.{name}.weight": torch.zeros(64) for name in norms})
        stored["mtp.fc.weight"] = torch.eye(64).repeat(1, 2)

    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    source = altered(plain("qwen3.5"), tmp_path / "m", tensors=add_head, config=put("mtp_num_hidden_layers", 1))
    folder, _ = packed_checkpoint(source, tmp_path, Recipe(Compressed("NVFP4"), {"in_proj_[ab]": None}))
    target = load(folder).target
    draft = load_mtp(target)
    assert draft.layers[0].mixer.qkv.matrix.format.kind == "nvfp4"
    request = Request(TEXT, 24)
    server = Joined(Models(target, draft), draft_size=3, prefill=16, prefix_cache=True)
    first, again = (server.generate(request)[0] for _ in range(2))
    assert tokens_of([first, again]) == tokens_of(generate(Models(target, None), [request])) * 2
    assert again.usage.cached_tokens > 0 and again.usage.rejected_draft_tokens > 0


def test_a_4_bit_copy_gets_the_bundled_draft_of_its_model(plain, tmp_path, monkeypatch, caplog):
    copy, tuned = (load(folder).target for folder in packed_checkpoint(plain("llama"), tmp_path, Awq()))
    original = load(plain("llama")).target
    stamp = identity.stamp(original, "org/base", "llama")
    stamp["target"]["norm_fingerprint"] = original.norm_fingerprint
    (draft := tmp_path / "bundled" / "draft").mkdir(parents=True)
    (draft / "config.json").write_text(json.dumps({"plait": stamp}))
    monkeypatch.setattr(identity, "BUNDLED", draft.parent)
    assert [identity.bundled_draft(each) for each in (original, copy, tuned)] == [draft, draft, None]
    identity.check_stamp({"plait": stamp}, draft, copy)
    assert "trained for" not in caplog.text
    assert copy.fingerprint == load(tmp_path / "packed", ranks=Ranks(1, 2)).target.fingerprint != original.fingerprint


def test_matrices_of_one_shape_are_checked_in_each_of_their_formats(plain, tmp_path):
    others = {r"0\.self_attn\.o_proj": Compressed("W4A16_ASYM", 16), "down_proj": None}
    folder, _ = packed_checkpoint(plain("llama"), tmp_path, Recipe(Compressed(), others))
    calls = record_calls(load(folder), width=1, branches=1)
    assert [call.label for call in calls if "64x64" in call.label] == [
        f"linear(x 64 float32, matrix 64x64 {packing}, residual 64 float32)"
        for packing in ("int4/16/float32/zeros", "int4/32/float32")
    ]
    assert [call.has_quantized_weights for call in calls if call.op == "feed_forward"] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["w4a16-zeros", "nvfp4", "mxfp4"])
def test_whole_steps_are_checked_in_the_checkpoints_format(plain, tmp_path, layout, monkeypatch):
    checkpoint = Checkpoint.open(packed_checkpoint(plain("hybrid"), tmp_path, LAYOUTS[layout])[0])
    assert all(agreement.holds for _, agreement in compare_steps(checkpoint, c_kernels()))
    pack = c_kernels().pack

    def swap_nibbles(weight, *rest, **options):
        if isinstance(weight, Quantized):
            weight = replace(weight, values=(weight.values << 4) | (weight.values >> 4))
        return pack(weight, *rest, **options)

    monkeypatch.setattr(c_kernels(), "pack", swap_nibbles)
    assert not next(compare_steps(checkpoint, c_kernels()))[1].holds


@pytest.mark.slow
@pytest.mark.parametrize(("name", "packer"), [("hybrid", Awq()), ("qwen3.5", Gptq(act_order=True))])
def test_plait_check_passes_on_two_shards(plain, tmp_path, name, packer):
    folder, _ = packed_checkpoint(plain(name), tmp_path, Recipe(packer, {"in_proj_[ab]": None}))
    flags = "--model-id", folder, "--num-shard", 2, "--max-batch-size", 2, "--max-batch-prefill-tokens", 16
    done = subprocess.run([*PLAIT, "check", "--device", "cpu", *map(str, flags)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
