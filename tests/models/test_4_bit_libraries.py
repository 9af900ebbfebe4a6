"""Checkpoints that ModelOpt, GPTQModel and AutoAWQ pack and dequantize themselves. `make test-packers` runs this."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from router.chat.models import tokenizer_of
from router.text import toy_tokenizers as toys
from small_models.folders import altered, drop
from small_models.four_bit_checks import check_packed, oracle_of, save_in_whole_groups
from small_models.four_bits import Awq, packed_checkpoint
from small_models.targets import VOCAB

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gptqmodel"), reason="run `make test-packers`")

CALIBRATION = torch.randint(VOCAB, (8, 64), generator=torch.Generator().manual_seed(0))


def widened(folder, root, weights):
    """A copy in which each module of `weights` has that weight, and none of its packed tensors."""

    def widen(stored):
        for name in list(stored):
            module, end = name.rsplit(".", 1)
            if module in weights and end != "bias":
                del stored[name]
        stored.update({f"{module}.weight": weight.contiguous() for module, weight in weights.items()})
        stored.update({name: tensor.float() for name, tensor in stored.items()})

    def unquantize(config):
        drop("quantization_config")(config)
        config["dtype"] = "float32"

    return altered(folder, root / "wide", tensors=widen, config=unquantize)


@pytest.mark.parametrize("algorithm", ["NVFP4", "MXFP4"])
@pytest.mark.parametrize("name", ["qwen3-experts", "hybrid-dense-rope"])
def test_modelopts_export(tmp_path, name, algorithm):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    model = oracle_of(save_in_whole_groups(name, tmp_path / "plain"))
    mtq.quantize(model, getattr(mtq, f"{algorithm}_DEFAULT_CFG"), lambda model: model(CALIBRATION, use_cache=False))
    export_hf_checkpoint(model, export_dir=(folder := tmp_path / "packed"))
    stored = load_file(folder / "model.safetensors")

    def dequantize(module):
        values, scales = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
        shape = torch.Size([len(values), 2 * values.shape[1]])
        if algorithm == "MXFP4":
            return MXFP4QTensor(shape, torch.float32, values).dequantize(scale=scales.view(-1, 1), block_sizes={-1: 32})
        whole = stored[f"{module}.weight_scale_2"]
        return NVFP4QTensor(shape, torch.float32, values).dequantize(
            scale=scales, double_scale=whole, block_sizes={-1: 16}
        )

    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    check_packed(folder, widened(folder, tmp_path, {module: dequantize(module) for module in modules}))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3-experts", dict(sym=True)),
        ("qwen3-experts", dict(sym=False)),
        ("llama", dict(sym=False, desc_act=True, act_group_aware=False)),
        ("llama", dict(sym=False, format="gptq_v2")),
    ],
    ids=["symmetric", "zeros", "act-order", "v2"],
)
def test_gptqmodels_checkpoint(tmp_path, monkeypatch, name, settings):
    monkeypatch.setenv("GPTQMODEL_DISABLE_PACK_EXT", "1")  # which takes minutes to compile
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # its default on two cores is too few for it
    monkeypatch.chdir(tmp_path)  # for its logs
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    source = save_in_whole_groups(name, tmp_path / "plain", mlp_only_layers=[])  # it needs experts in every layer
    toys.save(source, tokenizer_of("granite-4")._backend)
    config = QuantizeConfig(bits=4, group_size=32, offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    model.quantize([{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in CALIBRATION])
    model.save(str(folder := tmp_path / "packed"))

    loaded = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model.float()
    weights = {name: each.dequantize_weight().T for name, each in loaded.named_modules() if hasattr(each, "qweight")}
    check_packed(folder, widened(folder, tmp_path, weights))


class AutoAwq(Awq):
    """Its rounding, packing and unpacking of a matrix. Its search for scales was written for transformers 4."""

    def pack(self, matrix):
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.quantize.quantizer import AwqQuantizer
        from awq.utils.packing_utils import dequantize_gemm

        settings = SimpleNamespace(group_size=self.group, w_bit=4, zero_point=True)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, matrix.half())
        linear = torch.nn.Linear(*reversed(matrix.shape), bias=False)
        linear.weight.data = rounded
        packed = WQLinear_GEMM.from_linear(linear, 4, self.group, scales=scales.T, zeros=zeros.T)
        wide = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, self.group).T
        torch.testing.assert_close(wide.half(), rounded)
        return packed.state_dict(), wide.contiguous()


@pytest.mark.parametrize("name", ["qwen3-experts", "llama"])
def test_autoawqs_matrices(tmp_path, name):
    check_packed(*packed_checkpoint(save_in_whole_groups(name, tmp_path / "plain"), tmp_path, AutoAwq()))
