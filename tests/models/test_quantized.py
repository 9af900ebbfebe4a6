"""`--quantize`, and FP8 checkpoints whose tensors and config compressed-tensors made."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from plait_kernels.quantization import FP8
from plait_kernels.reference.backend import ReferenceKernels
from plait_models.errors import LoadError
from plait_models.sharding import Ranks
from plait_router.generation import Request
from small_models.folders import altered, put
from small_models.in_process import generate, load, tokens_of
from small_models.targets import NEW_TOKENS, PROMPTS, TARGETS, build, continued

REFERENCE = ReferenceKernels(torch.device("cpu"))
REQUESTS = [Request(prompt, NEW_TOKENS) for prompt in PROMPTS]


def llama_names(stored):
    """A module for each expert, as llm-compressor makes them."""
    for name in [name for name in stored if "moe.input_linear.weight" in name or "moe.output_linear.weight" in name]:
        block, module, kind = name.rsplit(".", 2)
        for expert, tensor in enumerate(stored.pop(name)):
            if module == "output_linear":
                stored[f"{block}.experts.{expert}.down_proj.{kind}"] = tensor
            else:
                gate, up = tensor.chunk(2) if len(tensor) > 1 else (tensor, tensor)
                stored[f"{block}.experts.{expert}.gate_proj.{kind}"] = gate
                stored[f"{block}.experts.{expert}.up_proj.{kind}"] = up


def granite_names(stored):
    for name in [name for name in stored if "moe.input_linear.weight" in name or "moe.output_linear.weight" in name]:
        module, kind = name.rsplit(".", 1)
        stored.update({f"{module}.{expert}.{kind}": tensor for expert, tensor in enumerate(stored.pop(name))})


def fp8_checkpoint(source, root, **strategy):
    """Its folder, and that of the same weights widened. Experts are quantized one by one, and stay stacked."""
    arguments, widened = QuantizationArgs(num_bits=8, type="float", **strategy), {}

    def one(matrix):
        rows, columns = arguments.block_structure or (
            1 if arguments.strategy == "channel" else len(matrix),
            matrix.shape[1],
        )
        scale = torch.nn.functional.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
        scale = scale.reshape(1) if arguments.strategy == "tensor" else scale
        values = quantize(matrix, scale, None, arguments, FP8)
        return values, scale, dequantize(values, scale, args=arguments)

    def compress(stored):
        for name, weight in list(stored.items()):
            if name.endswith(("_proj.weight", "_linear.weight", "_proj")):
                parts = one(weight) if weight.ndim == 2 else map(torch.stack, zip(*map(one, weight), strict=True))
                stored[name], stored[f"{name}_scale"], widened[name] = parts
                stored[name.removesuffix(".weight") + ".input_scale"] = torch.ones(1)

    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=arguments)}
    config = QuantizationConfig(config_groups=groups, format="float-quantized", quantization_status="compressed")
    folder = altered(
        source, root / "fp8", tensors=compress, config=put("quantization_config", json.loads(config.model_dump_json()))
    )
    return folder, altered(source, root / "wide", tensors=lambda stored: stored.update(widened))


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("hybrid", dict(strategy="channel")),
        ("granitemoe", dict(strategy="tensor")),
        ("cohere2", dict(strategy="block", block_structure=[16, 16])),
    ],
)
def test_an_fp8_checkpoint_gives_the_tokens_of_transformers_on_its_widened_weights(folders, tmp_path, name, strategy):
    folder, wide = fp8_checkpoint(folders.target(name), tmp_path, **strategy)
    want = continued(transformers.AutoModelForCausalLM.from_pretrained(wide, experts_implementation="eager"))
    for kernels in None, REFERENCE:  # one widens them, and one takes FP8
        assert tokens_of(generate(load(folder, kernels=kernels), REQUESTS)) == want


@torch.no_grad()
def assert_logprobs_are_those_of(oracle, folder):
    tokens = torch.tensor(PROMPTS[3])
    want = oracle(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None]).flatten()
    for kernels in None, REFERENCE:  # one widens the weights, and one takes FP8
        (update,) = generate(load(folder, kernels=kernels), [Request(PROMPTS[3], 1, prompt_logprobs=0)])
        assert [each.chosen for each in update.prompt_logprobs] == pytest.approx(want.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("name", "split", "strategy"),
    [
        ("hybrid", llama_names, dict(strategy="channel")),
        ("granitemoe", llama_names, dict(strategy="tensor")),
        ("granitemoe", llama_names, dict(strategy="block", block_structure=[7, 16])),
        ("granitemoe", granite_names, dict(strategy="channel")),
    ],
)
def test_fp8_experts_may_have_a_tensor_each(folders, tmp_path, name, split, strategy):
    stacked, wide = fp8_checkpoint(folders.target(name), tmp_path, **strategy)
    folder = altered(stacked, tmp_path / "split", tensors=split)
    assert not any(name.endswith("moe.input_linear.weight") for name in load_file(folder / "model.safetensors"))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(wide, experts_implementation="eager")
    assert_logprobs_are_those_of(oracle, folder)


@pytest.mark.parametrize(("name", "block"), [("granite", [8, 16]), ("granitemoe", [8, 16]), ("granite", None)])
def test_the_fp8_method_is_read_as_transformers_writes_and_reads_it(tmp_path, name, block):
    kind, fields = TARGETS[name]
    build(kind, **fields, intermediate_size=32).save_pretrained(tmp_path / "plain", save_original_format=False)
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer, widened = SimpleNamespace(quantization_config=settings), {}

    def compress(stored):
        for name in [name for name in stored if name.endswith(("_proj.weight", "_proj"))]:
            stored.update(Fp8Quantize(quantizer).convert({name: stored[name]}))
            widened[name] = Fp8Dequantize(quantizer)._dequantize_one(stored[name], stored[f"{name}_scale_inv"])

    config = put("quantization_config", json.loads(settings.to_json_string(use_diff=False)))
    folder = altered(tmp_path / "plain", tmp_path / "fp8", tensors=compress, config=config)
    wide = altered(tmp_path / "plain", tmp_path / "wide", tensors=lambda stored: stored.update(widened))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(wide, experts_implementation="eager")
    assert_logprobs_are_those_of(oracle, folder)


@pytest.mark.parametrize(
    "config",
    [{"quant_method": "fp8", "activation_scheme": "static"}, {"quant_method": "modelopt", "quant_algo": "FP8"}, None],
    ids=["autofp8", "modelopt", "modelopt-with-a-config-of-its-own"],
)
def test_scales_may_be_scalars_beside_those_of_the_kv_cache(folders, tmp_path, config):
    def scalars(stored):
        stored.update({name: tensor.reshape(()) for name, tensor in stored.items() if name.endswith("_scale")})
        for name in "k_proj.k_scale", "v_proj.v_scale", "kv_scale":
            stored[f"model.layers.0.self_attn.{name}"] = torch.tensor(1.0)

    source, wide = fp8_checkpoint(folders.target("llama"), tmp_path, strategy="tensor")
    folder = altered(source, tmp_path / "m", tensors=scalars, config=put("quantization_config", config))
    assert_logprobs_are_those_of(transformers.AutoModelForCausalLM.from_pretrained(wide), folder)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.ones(6, 8), r"has shape \[6, 8\], which does not fit"),  # as many blocks as the weight has rows
        (torch.ones(48, 1, dtype=torch.uint8), "is torch.uint8, but a scale must be a float"),
    ],
)
def test_scales_that_would_be_misread_are_refused(folders, tmp_path, scale, message):
    source, _ = fp8_checkpoint(folders.target("llama"), tmp_path, strategy="channel")
    with pytest.raises(LoadError, match=message):
        load(altered(source, tmp_path / "m", tensors=put("model.layers.0.self_attn.o_proj.weight_scale", scale)))


@pytest.mark.parametrize("split", [None, llama_names, granite_names])
def test_a_shard_of_an_fp8_checkpoint_keeps_the_stored_values(folders, triton_kernels, tmp_path, split):
    if not (kernels := triton_kernels()).has_fp8:
        pytest.skip("this GPU has no FP8")
    folder, wide = fp8_checkpoint(folders.target("hybrid"), tmp_path, strategy="channel")
    folder = altered(folder, tmp_path / "split", tensors=split)
    ours, theirs = (load(each, kernels=kernels, ranks=Ranks(1, 2)).target.layers for each in (folder, wide))

    def matrices(layers):
        feed_forward = layers[0].feed_forward
        mixers = layers[0].mixer.in_proj, layers[0].mixer.out, layers[1].mixer.qkv
        return [
            *(each.matrix for each in mixers),
            *vars(feed_forward.mlp).values(),
            *vars(feed_forward.experts.stack).values(),
        ]

    for got, want in zip(matrices(ours), matrices(theirs), strict=True):
        assert got.data.dtype == FP8
        torch.testing.assert_close(got.data.float() * got.scales, want.data, rtol=1e-6, atol=0)


def test_fp8_at_load_needs_a_device_that_has_it(folders):
    with pytest.raises(LoadError, match="sm_89"):
        load(folders.target("llama"), scheme="fp8")


@pytest.mark.parametrize(("name", "drafter"), [("hybrid", "medusa-v2"), ("cohere2", "eagle")])
def test_int8_gives_the_same_tokens_on_the_c_kernels_with_drafts_and_the_cache(folders, name, drafter):
    want = tokens_of(generate(load(folders.target(name), kernels=REFERENCE, scheme="int8"), REQUESTS))
    models = load(folders.target(name), folders.draft(name, drafter), 3, scheme="int8")
    assert tokens_of(generate(models, REQUESTS * 2, draft_size=3, prefix_cache=True)) == want * 2
    assert models.target.lm_head.matrix.data.dtype == torch.int8


def test_the_router_and_the_state_space_stay_unquantized(folders):
    quantized, plain = (load(folders.target("hybrid"), scheme=scheme).target.layers[0] for scheme in ("int8", None))
    assert quantized.feed_forward.experts.router.scales is None
    assert quantized.feed_forward.experts.stack.down.scales is not None
    for name in "conv_weight", "dt_bias", "a", "d":
        assert torch.equal(getattr(quantized.spec, name), getattr(plain.spec, name))
