"""What is read from the configs of quantized checkpoints, and what is refused."""

from pathlib import Path

import pytest

from plait_models.compressed import FourBits, read_quantization
from plait_models.errors import LoadError

W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}


def compressed(layout, weights, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, **more}


def read(config):
    return read_quantization({"quantization_config": config}, Path("model"), apart=False)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "the quantization method bitsandbytes"),
        ({"group_size": 64, "bits": 4, "mode": "affine"}, "no quant_method, such as MLX writes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 in e5m2"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 8}}}, "8-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 8}, "GPTQ in groups of 8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ in the marlin format"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "GPTQ packed in int16"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "GPTQ with a hadamard rotation"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "AWQ in the gemv format"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}},
            },
            "ModelOpt's MXFP8",
        ),
        (compressed("int-quantized", {"num_bits": 8, "strategy": "channel"}), "int-quantized with 8-bit int weights"),
        (compressed("pack-quantized", W4 | {"num_bits": 8}), "pack-quantized with 8-bit int weights"),
        (compressed("marlin-24", W4), "marlin-24"),
        (compressed("float-quantized", {"type": "float", "num_bits": 4}), "float-quantized with 4-bit float"),
        (compressed("mxfp8-quantized", {"type": "float", "group_size": 32}), "mxfp8-quantized"),
        (compressed("pack-quantized", W4, transform_config={"config_groups": {}}), "with transforms"),
        (compressed("pack-quantized", W4, sparsity_config={"format": "sparse-24-bitmask"}), "with sparsity"),
    ],
)
def test_a_scheme_that_is_not_built_is_refused_by_name_with_the_way_out(config, named):
    with pytest.raises(LoadError, match=f"{named}.* is not supported.*--quantize int8 or int4"):
        read(config)


@pytest.mark.parametrize(
    "config",
    [
        compressed("pack-quantized", W4, ignore=["lm_head", r"re:.*\.mlp\..*"]),
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {r"-:.*\.mlp": {}}},
        {"quant_method": "awq", "zero_point": False, "modules_to_not_convert": ["mlp"]},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*.mlp*"]},
        {"producer": {"name": "modelopt"}, "quant_algo": "NVFP4", "ignore": ["lm_head", "*.mlp*"]},
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*.mlp*"]}},
    ],
)
def test_each_library_names_the_modules_that_it_leaves(config):
    quantization = read(config)
    assert quantization.format_of(["model.layers.0.self_attn.q_proj"]) in (FourBits("int4", 128), FourBits("nvfp4", 16))
    assert quantization.format_of(["model.layers.0.mlp.up_proj"]) is None
    assert quantization.format_of(["lm_head"]) is None
