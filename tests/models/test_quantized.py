"""`--quantize`, and FP8 checkpoints whose tensors and config compressed-tensors made."""

import json

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize

from plait_kernels.quantization import FP8
from plait_kernels.reference.backend import ReferenceKernels
from plait_models.errors import LoadError
from plait_models.sharding import Ranks
from plait_router.generation import Request
from small_models.folders import altered, put
from small_models.in_process import generate, load, tokens_of
from small_models.targets import NEW_TOKENS, PROMPTS, continued

REFERENCE = ReferenceKernels(torch.device("cpu"))
REQUESTS = [Request(prompt, NEW_TOKENS) for prompt in PROMPTS]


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


def test_a_shard_of_an_fp8_checkpoint_keeps_the_stored_values(folders, triton_kernels, tmp_path):
    if not (kernels := triton_kernels()).has_fp8:
        pytest.skip("this GPU has no FP8")
    folder, wide = fp8_checkpoint(folders.target("hybrid"), tmp_path, strategy="channel")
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


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-quantized"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "float-quantized",
                "config_groups": {"a": {"weights": {"type": "float", "num_bits": 4}}},
            },
            "num_bits is 4",
        ),
    ],
)
def test_other_schemes_are_refused_by_name(folders, tmp_path, config, named):
    with pytest.raises(LoadError, match=named):
        load(altered(folders.target("llama"), tmp_path / "m", config=put("quantization_config", config)))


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
