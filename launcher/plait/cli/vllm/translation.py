"""Turns the flags of `vllm serve` into Plait's own, and says which of them have no effect."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from plait.cli.vllm.syntax import Arity, CommandLine, Flags, Meaning, Vocabulary, json_object, plain_count
from plait.cli.vllm.unused import UNUSED_FLAGS
from plait.errors import Fatal
from plait_engine.config import MAX_DRAFT_SIZE

_OTHER_NAMES = {
    "--async-scheduling": "--run-ahead",
    "--device-memory-utilization": "--cuda-memory-fraction",
    "--disable-fastapi-docs": "--disable-docs",
    "--download-dir": "--huggingface-hub-cache",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--mamba-ssm-cache-dtype": "--state-dtype",
    "--max-logprobs": "--max-top-n-tokens",
    "--max-num-queued-reqs": "--max-concurrent-requests",
    "--otlp-traces-endpoint": "--otlp-endpoint",
    "--quantization": "--quantize",
    "--shutdown-timeout": "--graceful-termination-timeout",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-stages",
    "-q": "--quantize",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--num-shard",
}
_SPECULATIVE_KEYS = {  # flags that set one key of --speculative-config
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
    "--speculative-model": "model",
    "--num-speculative-tokens": "num_speculative_tokens",
}
_TAKE_SEVERAL = "--api-key", "--served-model-name"
_TOKEN_COUNTS = "--max-total-tokens", "--max-input-tokens", "--max-batch-prefill-tokens", "--max-batch-total-tokens"
_OTHER_VALUES: dict[str, dict[str, str | None]] = {  # None leaves the flag out
    "--dtype": {"half": "float16", "float": "float32"},
    "--max-total-tokens": {"auto": None, "-1": None},
    "--quantize": {"None": None},
    "--state-dtype": {"auto": None},
}
_LOOKUP_METHODS = "ngram", "[ngram]", "ngram_gpu", "suffix"
_DRAFT_METHODS = "eagle", "eagle3", "medusa"


@dataclass
class Translation:
    flags: Flags  # Plait's and TGI's
    without_effect: dict[str, str] = field(default_factory=dict)  # the reason for each

    def values(self, flag: str) -> list[str]:
        values = self.flags.get(flag)
        return values if isinstance(values, list) else []

    def set(self, flag: str, value: object) -> None:
        """A flag of Plait's own, if it is given as well, wins."""
        self.flags.setdefault(flag, [str(value)])


def with_vllms_flags(own: Vocabulary) -> Vocabulary:
    vocabulary = {flag: Meaning(flag, unused.arity) for flag, unused in UNUSED_FLAGS.items()}
    vocabulary |= {flag: Meaning(flag, arity, adds_up=arity == "many") for flag, (arity, _) in _TRANSLATED.items()}
    vocabulary |= own
    vocabulary |= {flag: vocabulary[flag]._replace(arity="many") for flag in _TAKE_SEVERAL}
    vocabulary |= {flag: Meaning("--speculative-config", "one", keys=(key,)) for flag, key in _SPECULATIVE_KEYS.items()}
    return vocabulary | {other: vocabulary[flag] for other, flag in _OTHER_NAMES.items()}


def translate(line: CommandLine) -> Translation:
    translation = Translation(dict(line.flags))
    if line.flags.get("--load-format") == ["dummy"]:
        del translation.flags["--load-format"]
        translation.flags["--random-weights"] = True
    for flag in [each for each in translation.flags if each in UNUSED_FLAGS]:
        _judge(flag, line.spellings[flag], translation)
    for flag, (_, apply) in _TRANSLATED.items():
        values = translation.values(flag)
        if translation.flags.pop(flag, False):
            apply(values, translation)
    _translate_values(translation)
    return translation


def _judge(flag: str, typed: str, translation: Translation) -> None:
    unused = UNUSED_FLAGS[flag]
    given = translation.flags.pop(flag)
    if not unused.refused:
        translation.without_effect[typed] = unused.reason
        return
    values = given if isinstance(given, list) else []
    is_harmless = not given or (len(values) == 1 and values[0].strip() in (*unused.harmless, "", "None"))
    if not is_harmless:
        but = f" with other than {' or '.join(unused.harmless)}" if unused.harmless else ""
        raise Fatal(f"{typed} is not supported{but}; {unused.reason}")


def _translate_values(translation: Translation) -> None:
    flags = translation.flags
    for flag, others in _OTHER_VALUES.items():
        for value in others.keys() & translation.values(flag):
            del flags[flag]
            if others[value]:
                translation.set(flag, others[value])
    for flag in flags.keys() & _TOKEN_COUNTS:
        flags[flag] = list(map(plain_count, translation.values(flag)))
    if len(keys := translation.values("--api-key")) > 1:
        flags["--api-key"] = keys[:1]
        flags["--extra-api-key"] = keys[1:] + translation.values("--extra-api-key")


def _allowed_origins(values: list[str], translation: Translation) -> None:
    try:
        origins = json.loads(values[0])
    except ValueError:
        origins = None
    if not isinstance(origins, list) or not all(isinstance(each, str) for each in origins):
        raise Fatal("""--allowed-origins must be a JSON list, such as '["https://example.com"]'""")
    translation.set("--cors-allow-origin", ",".join(origins))


def _hf_token(values: list[str], translation: Translation) -> None:
    """Without a value it asks for the token of `hf auth login`, which is used anyway."""
    os.environ["HF_TOKEN"] = values[0]


def _lora_modules(values: list[str], translation: Translation) -> None:
    entries = translation.values("--lora-adapters").copy()
    for name, place in (module for value in values for module in _modules_in(value)):
        if "," in name + place or "=" in place:
            raise Fatal(f"--lora-modules has {name}={place}; a name cannot hold a comma, nor a path a comma or an =")
        entries.append(f"{name}={place}")
    translation.flags["--lora-adapters"] = [",".join(entries)]


def _modules_in(value: str) -> list[tuple[str, str]]:
    """NAME=PATH, a JSON object with a name and a path, or a list of those."""
    if not value.strip():
        return []
    if not value.lstrip().startswith(("{", "[")):
        name, _, place = value.partition("=")
        return [_module({"name": name, "path": place}, value)]
    try:
        parsed = json.loads(value)
    except ValueError as error:
        raise Fatal(f"--lora-modules has {value}, which is not valid JSON: {error}") from error
    return [_module(each, value) for each in (parsed if isinstance(parsed, list) else [parsed])]


def _module(fields: object, typed: str) -> tuple[str, str]:
    match fields:
        case {"name": str(name), "path": str(place)} if name and place:
            return name, place
    raise Fatal(f'--lora-modules has {typed}; write NAME=PATH or {{"name": "NAME", "path": "PATH"}}')


def _speculative_config(values: list[str], translation: Translation) -> None:
    """No draft changes the output, so whatever Plait lacks here gets a warning."""
    config = {key: value for key, value in json_object("--speculative-config", values[0]).items() if value is not None}
    _choose_draft(config, translation)
    if (count := config.pop("num_speculative_tokens", None)) is not None:
        if not str(count).isdecimal():
            raise Fatal(f"num_speculative_tokens in --speculative-config is {count!r}, which is no count")
        count = int(count)  # a template may have quoted it
        if count > MAX_DRAFT_SIZE:
            translation.without_effect[f"num_speculative_tokens above {MAX_DRAFT_SIZE}"] = "no draft is longer"
        translation.set("--speculate", min(count, MAX_DRAFT_SIZE))
    for key in config:
        translation.without_effect[f"--speculative-config.{key}"] = "see --speculate-policy and --draft-model-id"


def _choose_draft(config: dict[str, Any], translation: Translation) -> None:
    """Takes the keys that it uses out of the config."""
    method = str(config.pop("method", ""))
    model = config.pop("model", None)
    if method in _LOOKUP_METHODS or model in _LOOKUP_METHODS:
        translation.set("--draft-model-id", "none")
    elif method.endswith("mtp") and (model is None or [model] == translation.values("--model-id")):
        return  # a model's own head is found without a flag
    elif method and method not in _DRAFT_METHODS and not method.endswith("mtp"):
        reason = f"the method {method} is not built, so Plait's own drafts are used"
        translation.without_effect["--speculative-config.method"] = reason
    elif model:
        subfolder = f"/{config.pop('subfolder')}" if "subfolder" in config else ""
        revision = f"@{config.pop('revision')}" if "revision" in config else ""
        translation.set("--draft-model-id", f"{model}{subfolder}{revision}")


def _structured_outputs_config(values: list[str], translation: Translation) -> None:
    flag = "--structured-outputs-config"
    for key, value in json_object(flag, values[0]).items():
        if value and key not in ("backend", "reasoning_parser", "reasoning_parser_plugin"):
            raise Fatal(f"{flag}.{key} is not supported; a request's own schema or grammar decides what is allowed")
    translation.without_effect[flag] = "grammars are always llguidance's"


_TRANSLATED: dict[str, tuple[Arity, Callable[[list[str], Translation], None]]] = {
    "--allowed-origins": ("one", _allowed_origins),
    "--enable-lora": ("none", lambda values, translation: None),  # adapters need no switch
    "--enforce-eager": ("none", lambda values, translation: translation.set("--cuda-graphs", 0)),
    "--hf-token": ("optional", _hf_token),
    "--lora-modules": ("many", _lora_modules),
    "--mamba-cache-dtype": ("one", lambda values, translation: translation.set("--state-dtype", values[0])),
    "--speculative-config": ("one", _speculative_config),
    "--structured-outputs-config": ("one", _structured_outputs_config),
}
