"""Packs checkpoints in 4 bits. compressed-tensors packs its own layouts, and rounds the weights for the others."""

import json
import re
from dataclasses import dataclass, field

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from small_models.folders import altered, put

LINEAR = r"(_proj\w*|_linear)(\.weight)?$"


def by_group(matrix, group):
    groups = matrix.unflatten(1, (-1, group or matrix.shape[1]))
    return groups.amin(-1), groups.amax(-1)


@dataclass(frozen=True)
class Compressed:
    """Each packer gives a matrix's tensors, by what follows its module's name, and the weight that they stand for."""

    preset: str = "W4A16"
    group: int | None = 32

    @property
    def format(self):
        return "pack-quantized" if self.preset.startswith("W4") else f"{self.preset[:5].lower()}-pack-quantized"

    @property
    def scheme(self):
        scheme = preset_name_to_scheme(self.preset, ["Linear"])
        if self.format == "pack-quantized":
            sizes = dict(strategy="group", group_size=self.group) if self.group else dict(strategy="channel")
            scheme.weights = QuantizationArgs(num_bits=4, symmetric=scheme.weights.symmetric, **sizes)
        return scheme

    def pack(self, matrix):
        scheme = self.scheme
        whole = generate_gparam(matrix.min()[None], matrix.max()[None]) if "NVFP4" in self.preset else None
        scale, zero = calculate_qparams(*by_group(matrix, scheme.weights.group_size), scheme.weights, whole)
        state = {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero}
        if whole is not None:
            state |= {"weight_global_scale": whole, "input_global_scale": torch.ones(1)}
        compressor = BaseCompressor.get_value_from_registry(self.format)
        wide = fake_quantize(matrix.float(), scale.float(), zero, scheme.weights, global_scale=whole)
        tensors = compressor.compress(state, scheme)
        if self.format == "pack-quantized":  # in fp32, since a product of bf16 would be rounded
            wide = compressor.decompress(tensors | {"weight_scale": scale.float()}, scheme)["weight"]
        return tensors, wide

    def config(self):
        groups = {"group_0": self.scheme}
        config = QuantizationConfig(
            config_groups=groups, format=self.format, quantization_status="compressed", ignore=["lm_head"]
        )
        return json.loads(config.model_dump_json())


@dataclass(frozen=True)
class ModelOpt:
    algorithm: str = "NVFP4"

    def pack(self, matrix):
        if self.algorithm == "FP8":
            arguments = QuantizationArgs(num_bits=8, type="float")
            scale = matrix.abs().max() / 448
            values = quantize(matrix, scale, None, arguments, torch.float8_e4m3fn)
            return {"weight": values, "weight_scale": scale}, dequantize(values, scale, args=arguments)
        theirs, wide = Compressed(self.algorithm).pack(matrix)
        tensors = {"weight": theirs["weight_packed"], "weight_scale": theirs["weight_scale"]}
        if self.algorithm == "NVFP4":
            tensors |= {"weight_scale_2": 1 / theirs["weight_global_scale"][0], "input_scale": torch.tensor(1.0)}
        return tensors, wide

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": self.algorithm, "ignore": ["lm_head"]}


def words(nibbles, order=range(8)):
    """Eight to an int32 along the last dimension. Nibble i holds the value order[i]."""
    nibbles = np.pad(nibbles.numpy(), [(0, 0), (0, -nibbles.shape[1] % 8)]).astype(np.int64)
    total = sum(nibbles[:, value::8] * 16**place for place, value in enumerate(order))
    return torch.from_numpy(np.ascontiguousarray((total % 2**32).astype(np.uint32).view(np.int32)))


@dataclass(frozen=True)
class Gptq:
    group: int = 32
    symmetric: bool = False
    version: int = 1
    act_order: bool = False

    def round(self, matrix):
        """Levels [inputs, outputs], zeros and scales [groups, outputs], each input's group, and the weight."""
        inputs = matrix.shape[1]
        groups = torch.arange(inputs) // (inputs if self.group == -1 else self.group)
        if self.act_order:  # by the size of each input, which projections of the same input share
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        members = [matrix.T[groups == group].float() for group in range(groups.max() + 1)]
        low = torch.stack([each.amin(0).clamp(max=0) for each in members])
        high = torch.stack([each.amax(0).clamp(min=0) for each in members])
        scales = ((2 * torch.maximum(-low, high) if self.symmetric else high - low) / 15).half()
        zeros = torch.full_like(low, 8) if self.symmetric else (-low / scales).round()
        levels = ((matrix.T / scales[groups]).round() + zeros[groups]).clamp(0, 15)
        return levels, zeros, scales, groups, ((levels - zeros[groups]) * scales[groups]).T.contiguous()

    def pack(self, matrix):
        levels, zeros, scales, groups, wide = self.round(matrix)
        values = words(levels.T).T.contiguous()
        qzeros = words(zeros - int(self.version == 1))  # a zero of 0 borrows from the next, as in GPTQModel
        return {"qweight": values, "qzeros": qzeros, "scales": scales, "g_idx": groups.int()}, wide

    def config(self):
        layout = "gptq" if self.version == 1 else "gptq_v2"
        settings = dict(group_size=self.group, sym=self.symmetric, desc_act=self.act_order, checkpoint_format=layout)
        return {"quant_method": "gptq", "bits": 4, **settings}


@dataclass(frozen=True)
class Awq:
    group: int = 32

    def pack(self, matrix):
        levels, zeros, scales, _, wide = Gptq(self.group).round(matrix)
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {"qweight": words(levels, order), "qzeros": words(zeros, order), "scales": scales}, wide

    def config(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.group, "zero_point": True, "version": "gemm"}


@dataclass(frozen=True)
class Recipe:
    packer: object
    exceptions: dict = field(default_factory=dict)  # a pattern for names, and its packer or None
    config: dict | None = None
    split_experts: bool = True  # otherwise Granite's stay stacked

    def packer_of(self, name):
        usual = self.packer if re.search(LINEAR, name) else None
        return next((packer for pattern, packer in self.exceptions.items() if re.search(pattern, name)), usual)


def is_matrix(tensor):
    return tensor.ndim > 1 and tensor.numel() > 0


def modules_of(name, weight, split_experts):
    """The linear modules that a library would make of a tensor, in the order of its rows."""
    module = name.removesuffix(".weight")
    if weight.ndim == 2 or not split_experts:
        return {module: weight}
    block, kind = module.replace(".experts.", ".").rsplit(".", 1)
    halves = {"input_linear": ["gate_proj", "up_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    parts = halves.get(kind, [kind.replace("output_linear", "down_proj")])
    return {
        f"{block}.experts.{expert}.{part}": rows
        for expert, matrix in enumerate(weight)
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def packed_checkpoint(source, root, recipe):
    """Its folder, and that of the weights that it stands for."""
    recipe = recipe if isinstance(recipe, Recipe) else Recipe(recipe)
    widened = {}

    def pack_module(module, weight):
        if (packer := recipe.packer_of(f"{module}.weight")) is None:
            return {"weight": weight}, weight
        if weight.ndim == 2:
            return packer.pack(weight)
        tensors, wide = zip(*map(packer.pack, weight), strict=True)
        return {end: torch.stack([each[end] for each in tensors]) for end in tensors[0]}, torch.stack(wide)

    def pack(stored):
        for name in [name for name, weight in stored.items() if is_matrix(weight) and recipe.packer_of(name)]:
            weight, rows = stored.pop(name), []
            for module, part in modules_of(name, weight, recipe.split_experts).items():
                tensors, wide = pack_module(module, part)
                stored.update({f"{module}.{end}": tensor.contiguous() for end, tensor in tensors.items()})
                rows.append(wide.flatten(0, -2))
            widened[name] = torch.cat(rows).view(weight.shape)

    config = put("quantization_config", recipe.config or recipe.packer.config())
    folder = altered(source, root / "packed", tensors=pack, config=config)
    return folder, altered(source, root / "wide", tensors=lambda stored: stored.update(widened))
