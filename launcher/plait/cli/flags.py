"""How the commands declare their flags."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer
from annotated_types import Ge, Le
from pydantic import AliasChoices

from plait.environment import configure_hub, kernel_settings
from plait.errors import Fatal
from plait_engine.config import LARGEST_COUNT, ConfigError, EngineConfig
from plait_engine.logs import start_log
from plait_server.settings import Backend, Device, Dtype

Command = Callable[..., None]

_OLDER_NAMES = {"max-input-tokens": ["max-input-length"], "huggingface-hub-cache": ["weights-cache-override"]}
VLLM_VARIABLES = {  # by the flag that reads each
    "allow-runtime-lora-updating": "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "api-key": "VLLM_API_KEY",
}


def flag(
    name: str, text: str, low: int | None = None, high: int = LARGEST_COUNT, also: Sequence[str] = (), off: str = ""
) -> Any:
    """An option with an environment variable of its name, as in TGI. `also` are other names, `off` its opposite."""
    own_names = name, *_OLDER_NAMES.get(name, ())
    variables = [each.upper().replace("-", "_") for each in own_names]
    if name in VLLM_VARIABLES:
        variables.append(VLLM_VARIABLES[name])
    options = [f"--{each}" for each in own_names]
    if off:
        options[0] += f"/{off}"
    return typer.Option(
        *options,
        *also,
        envvar=variables if len(variables) > 1 else variables[0],
        help=text,
        min=low,
        max=None if low is None else high,
    )


def flag_for_setting(name: str) -> Any:
    """The option for a field of `EngineConfig`."""
    field = EngineConfig.model_fields[name]
    low = next((each.ge for each in field.metadata if isinstance(each, Ge)), None)
    high = next((each.le for each in field.metadata if isinstance(each, Le)), LARGEST_COUNT)
    aliases = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else []
    own, *others = (str(each).replace("_", "-") for each in (name, *aliases))
    has_opposite = field.annotation in (bool, bool | None) and field.default is not False
    also = [f"--{each}/--no-{each}" if has_opposite else f"--{each}" for each in others]
    return flag(own, field.description or "", low, high, also, off=f"--no-{own}" if has_opposite else "")  # type: ignore[arg-type]


def positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value} is not a positive number")
    return value


def with_config(settings: Iterable[str]) -> Callable[[Command], Command]:
    """Show typer these settings as flags, in place of the parameter `config`. The log starts before the command."""
    flags = [_parameter_for_setting(name) for name in settings]

    def build(**given: Any) -> EngineConfig:
        start_log(as_json=given.get("json_output", False))
        try:
            config = EngineConfig(**given, **kernel_settings())
        except ConfigError as error:
            raise Fatal(error) from error
        configure_hub(config)
        return config

    return lambda command: _expand(command, "config", flags, build)


def with_groups(command: Command) -> Command:
    """Show typer each field of a parameter that is a dataclass as a flag of its own."""
    for name, parameter in inspect.signature(command).parameters.items():
        group = parameter.annotation
        if isinstance(group, type) and dataclasses.is_dataclass(group):
            command = _expand(command, name, list(inspect.signature(group).parameters.values()), group)
    return command


def _parameter_for_setting(name: str) -> inspect.Parameter:
    field = EngineConfig.model_fields[name]
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[field.annotation, flag_for_setting(name)],
    )


def _expand(command: Command, name: str, flags: list[inspect.Parameter], build: Callable[..., Any]) -> Command:
    """The command with these flags in place of one parameter, whose value is built from them."""

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        value = build(**{each.name: given.pop(each.name) for each in flags})
        command(**{name: value}, **given)

    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parameters += flags if parameter.name == name else [parameter]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(expanded)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    return expanded


RevisionFlag = Annotated[str | None, flag_for_setting("revision")]
DeviceFlag = Annotated[Device, flag_for_setting("device")]
DtypeFlag = Annotated[Dtype, flag_for_setting("dtype")]
KernelsFlag = Annotated[Backend, flag_for_setting("kernels")]
