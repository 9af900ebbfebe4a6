"""Reads the config of a quantized checkpoint, and refuses by name what is not built.

This needs no torch, so that the launcher can refuse a model before downloading it.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, Field, PositiveInt

from plait_models.config import Config, read_json
from plait_models.errors import LoadError

# Each may be the only place that names the scheme.
MODELOPT_CONFIG = "hf_quant_config.json"
GPTQ_CONFIG = "quantize_config.json"
AWQ_CONFIG = "quant_config.json"
CONFIGS_APART = [MODELOPT_CONFIG, GPTQ_CONFIG, AWQ_CONFIG]

# For activations and the KV cache, which Plait does not round as the checkpoint says.
UNUSED_SCALES = (
    ".input_scale", ".output_scale", "activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale",
    ".input_global_scale", ".input_zero_point", ".k_zero_point", ".v_zero_point", "_proj.k_bias", "_proj.v_bias",
)  # fmt: skip
SMALLEST_GROUP = 16

_WAY_OUT = (
    "Plait reads FP8, NVFP4, MXFP4, and 4-bit AWQ, GPTQ and compressed-tensors; "
    "pass such a checkpoint, or the unquantized model with --quantize int8 or int4"
)
_BY_CLASS = ".*"  # a target such as "Linear"
_HEAD = "lm_head$"


class FourBits(NamedTuple):
    kind: Literal["int4", "nvfp4", "mxfp4"]
    group: int | None  # None is the whole row
    symmetric: bool = True


class Rule(NamedTuple):
    modules: str  # a regular expression for the start of their names
    format: FourBits | None  # None is any other format


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's config says. Its tensors have the last word on which modules are quantized."""

    method: str | None = None
    scale_block: tuple[int, int] | None = None  # the outputs and inputs that share an FP8 scale, if in blocks
    rules: tuple[Rule, ...] = ()  # the first that matches counts
    zeros_less_one: bool = False  # as in GPTQ's first format
    act_order: bool = False  # GPTQ has scattered the groups, and only each module's `g_idx` tells how

    @property
    def formats(self) -> set[FourBits]:
        return {rule.format for rule in self.rules if rule.format}

    def format_of(self, spellings: Sequence[str]) -> FourBits | None:
        """Of the linear module that goes by these names."""
        matches = (rule for rule in self.rules if any(re.match(rule.modules, name) for name in spellings))
        return next((rule.format for rule in matches), None)


class _Unbuilt(Exception):
    """Names a scheme."""


def read_quantization(fields: dict[str, Any], folder: Path, *, apart: bool = True) -> Quantization:
    """`fields` is config.json. The `CONFIGS_APART` are read too, unless `apart` is false."""
    found = _from_model_config(fields, folder / "config.json")
    if not apart:
        return found
    if (path := folder / MODELOPT_CONFIG).exists():
        stated = _parse(_modelopt, read_json(path).get("quantization") or {}, path)
        found = found if found.method else stated
    for name, reader in (GPTQ_CONFIG, _gptq), (AWQ_CONFIG, _awq):
        if not found.method and (path := folder / name).exists():
            settings = read_json(path)
            found = _parse(_by_method if "quant_method" in settings else reader, settings, path)
    return found


def scale_block(fields: dict[str, Any], path: Path) -> tuple[int, int] | None:
    """`Quantization.scale_block`, from the config.json at `path`."""
    return _from_model_config(fields, path).scale_block


class _Model(Config):
    quantization_config: dict[str, Any] | None = None


def _from_model_config(fields: dict[str, Any], path: Path) -> Quantization:
    settings = _Model.parse(fields, path).quantization_config
    return Quantization() if settings is None else _parse(_by_method, settings, path)


def _parse(reader: Callable[[Any, Path], Quantization], settings: Any, path: Path) -> Quantization:
    try:
        return reader(settings, path)
    except _Unbuilt as scheme:
        raise LoadError(f"{path}: {scheme} is not supported. {_WAY_OUT}") from None


def _by_method(settings: dict[str, Any], path: Path) -> Quantization:
    readers = {"compressed-tensors": _compressed_tensors, "fp8": _fp8, "gptq": _gptq, "awq": _awq}
    method = str(settings.get("quant_method") or "").lower()
    # Older ModelOpt exports name no method, and may hold a copy of hf_quant_config.json.
    unwrapped = settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings
    if method.startswith("modelopt") or (not method and "quant_algo" in unwrapped):
        return _modelopt(unwrapped, path)
    if not method:
        raise _Unbuilt("a quantization_config with no quant_method, such as MLX writes,")
    if method not in readers:
        raise _Unbuilt(f"the quantization method {method}")
    return readers[method](settings, path)


def _int4(scheme: str, bits: object, group: int | None, symmetric: bool) -> FourBits:
    if bits != 4:
        raise _Unbuilt(f"{bits}-bit {scheme}")
    if group is None or group <= 0:
        return FourBits("int4", None, symmetric)
    if group % SMALLEST_GROUP:
        raise _Unbuilt(f"{scheme} in groups of {group}, which is no multiple of {SMALLEST_GROUP},")
    return FourBits("int4", group, symmetric)


def _skipped(patterns: Iterable[str]) -> list[Rule]:
    return [Rule(pattern, None) for pattern in patterns]


class _Fp8(Config):
    """As AutoFP8 and transformers write it."""

    fmt: str = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def _fp8(settings: dict[str, Any], path: Path) -> Quantization:
    config = _Fp8.parse(settings, path)
    if config.fmt != "e4m3":
        raise _Unbuilt(f"FP8 in {config.fmt}")
    return Quantization("fp8", config.weight_block_size)


class _Weights(Config):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None


class _Group(Config):
    targets: tuple[str, ...] = ()
    weights: _Weights | None = None  # None quantizes only activations
    format: str | None = None


class _Sparsity(Config):
    format: str = "dense"


class _CompressedTensors(Config):
    format: str = "dense"
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    ignore: tuple[str, ...] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None


def _compressed_tensors(settings: dict[str, Any], path: Path) -> Quantization:
    config = _CompressedTensors.parse(settings, path)
    if config.transform_config:
        raise _Unbuilt("compressed-tensors with transforms (the rotations of SpinQuant or QuIP)")
    if config.sparsity_config and config.sparsity_config.format != "dense":
        raise _Unbuilt(f"compressed-tensors with sparsity ({config.sparsity_config.format})")
    if not config.config_groups and config.format != "dense":
        raise _Unbuilt(f"compressed-tensors' {config.format} without config_groups")
    rules = []
    block = None
    for group in config.config_groups.values():
        if group.weights:
            stored_as = _group_format(group.weights, group.format or config.format)
            rules += [Rule(_target_pattern(target), stored_as) for target in group.targets]
            block = block or group.weights.block_structure
    rules.sort(key=lambda rule: rule.modules == _BY_CLASS)  # a name counts before a class
    ignored = _skipped(pattern for name in config.ignore or () if (pattern := _target_pattern(name)) != _BY_CLASS)
    orders = {group.weights.actorder for group in config.config_groups.values() if group.weights}
    act_order = bool(orders) and orders <= {True, "group", "dynamic"}  # "weight" leaves the groups in place
    return Quantization("compressed-tensors", block, (*ignored, *rules), act_order=act_order)


def _group_format(weights: _Weights, layout: str) -> FourBits | None:
    """None is FP8."""
    group = weights.group_size
    match weights.type, weights.num_bits, layout:
        case "float", 8, "float-quantized" | "naive-quantized" | "mixed-precision":
            if weights.symmetric and (group or 0) <= 0:
                return None
        case "float", 4, "nvfp4-pack-quantized" | "mxfp4-pack-quantized" | "mixed-precision":
            if weights.symmetric and group in (16, 32):
                return FourBits("nvfp4" if group == 16 else "mxfp4", group)
        case "int", 4, "pack-quantized" | "mixed-precision":
            if weights.strategy in (None, "group", "channel"):
                return _int4("compressed-tensors", 4, group, weights.symmetric)
    symmetry = "" if weights.symmetric else "asymmetric "
    scales = f"groups of {group}" if (group or 0) > 0 else weights.strategy or "tensor"
    raise _Unbuilt(
        f"compressed-tensors' {layout} with {symmetry}{weights.num_bits}-bit {weights.type} weights scaled by {scales}"
    )


def _target_pattern(target: str) -> str:
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return _BY_CLASS if target[:1].isupper() else re.escape(target) + "$"


_MODELOPT_FORMATS: dict[str | None, FourBits | None] = {
    **dict.fromkeys([None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN"]),  # None quantizes only the KV cache
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], FourBits("nvfp4", 16)),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], FourBits("mxfp4", 32)),
}


class _ModelOptLayer(Config):
    quant_algo: str | None = None
    group_size: int | None = None


class _ModelOpt(_ModelOptLayer):
    quantized_layers: dict[str, _ModelOptLayer] | None = None
    ignore: tuple[str, ...] | None = Field(None, validation_alias=AliasChoices("ignore", "exclude_modules"))


def _modelopt(settings: dict[str, Any], path: Path) -> Quantization:
    config = _ModelOpt.parse(settings, path)
    if config.quant_algo == "MIXED_PRECISION":
        layers = config.quantized_layers or {}
        rules = [Rule(re.escape(name) + r"($|\.)", _modelopt_format(layer)) for name, layer in layers.items()]
    else:
        rules = [*_skipped(map(fnmatch.translate, config.ignore or ())), Rule(_BY_CLASS, _modelopt_format(config))]
    return Quantization("modelopt", rules=tuple(rules))


def _modelopt_format(layer: _ModelOptLayer) -> FourBits | None:
    if layer.quant_algo not in _MODELOPT_FORMATS:
        raise _Unbuilt(f"ModelOpt's {layer.quant_algo}")
    found = _MODELOPT_FORMATS[layer.quant_algo]
    if found and layer.group_size not in (None, found.group):
        raise _Unbuilt(f"ModelOpt's {layer.quant_algo} in groups of {layer.group_size}")
    return found


class _GptqOverride(Config):
    bits: int | float | None = None
    group_size: int | None = None
    sym: bool | None = None


class _Gptq(Config):
    bits: int | float = 4
    group_size: int = -1
    sym: bool = True
    desc_act: bool | None = None
    static_groups: bool | None = None
    checkpoint_format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None
    lm_head: bool = False
    dynamic: dict[str, _GptqOverride | bool] | None = None  # by a pattern, which skips its modules after "-:"


def _gptq(settings: dict[str, Any], path: Path) -> Quantization:
    config = _Gptq.parse(settings, path)
    layout = "marlin" if config.is_marlin_format else config.checkpoint_format.lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _Unbuilt(f"GPTQ in the {layout} format")
    if config.pack_dtype != "int32":
        raise _Unbuilt(f"GPTQ packed in {config.pack_dtype}")
    if config.rotation:
        raise _Unbuilt(f"GPTQ with a {config.rotation} rotation")
    rules = _skipped([] if config.lm_head else [_HEAD])
    for pattern, override in [*(config.dynamic or {}).items(), (_BY_CLASS, _GptqOverride())]:
        if pattern.startswith("-:") or isinstance(override, bool):
            rules += _skipped([pattern.removeprefix("-:")])
        else:
            own = config.model_copy(update=override.model_dump(exclude_none=True))
            rules.append(Rule(pattern.removeprefix("+:"), _int4("GPTQ", own.bits, own.group_size, own.sym)))
    act_order = bool(config.desc_act) and not config.static_groups
    return Quantization("gptq", rules=tuple(rules), zeros_less_one=layout == "gptq", act_order=act_order)


class _Awq(Config):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True
    version: str | None = None
    format: str | None = Field(None, validation_alias=AliasChoices("checkpoint_format", "format"))
    backend: str | None = None
    modules_to_not_convert: tuple[str, ...] | None = None


def _awq(settings: dict[str, Any], path: Path) -> Quantization:
    config = _Awq.parse(settings, path)
    for layout in config.version, config.format, config.backend if config.backend == "llm-awq" else None:
        if layout and layout.lower() != "gemm":
            raise _Unbuilt(f"AWQ in the {layout.lower()} format, rather than gemm,")
    skipped = _skipped([_HEAD, *(f".*{re.escape(name)}" for name in config.modules_to_not_convert or ())])
    everything = Rule(_BY_CLASS, _int4("AWQ", config.bits, config.group_size, not config.zero_point))
    return Quantization("awq", rules=(*skipped, everything))
