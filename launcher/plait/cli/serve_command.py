"""Reads the command line of `plait serve`, which may have been written for TGI or vLLM, before typer does."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from plait.cli.tgi_flags import FOREIGN_FLAGS, check_foreign
from plait.cli.vllm.syntax import CommandLine, Flags, Meaning, Vocabulary, read_config, read_words
from plait.cli.vllm.translation import translate, with_vllms_flags
from plait.cli.vllm.unused import unused_variables
from plait.errors import Fatal

log = logging.getLogger(__name__)

_MODEL = "--model-id"
_TGI_FLAGS = {
    f"--{name}": Meaning(f"--{name}", "none" if each.switch else "one") for name, each in FOREIGN_FLAGS.items()
}


@dataclass(frozen=True)
class _Leftovers:
    """What typer was not given. It is judged once the log has started."""

    words: list[str]  # TGI's flags, unknown ones, and bare words
    without_effect: dict[str, str]  # vLLM's flags
    known_flags: list[str]


class ServeCommand(TyperCommand):
    """Takes any command line of `plait serve`, and hands typer the flags that this command declares."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        serve = ctx.parent.command.commands["serve"]
        own = _vocabulary_of(serve.get_params(ctx)) | {"--config": Meaning("--config", "one")}
        vocabulary = with_vllms_flags(_TGI_FLAGS | {"-e": _TGI_FLAGS["--env"]} | own)
        typed = _with_model(read_words(args, vocabulary))
        line = _with_config_file(typed, vocabulary)
        if _MODEL not in line.flags:
            _check_no_flag_took_the_model(typed.flags)
        translation = translate(line)
        foreign = list(_words_of(translation.flags, _TGI_FLAGS))
        ctx.obj = _Leftovers([*line.others, *foreign], translation.without_effect, list(vocabulary))
        options = self.get_params(ctx)
        rest = super().parse_args(ctx, list(_words_of(translation.flags, _vocabulary_of(options))))
        ctx.params |= _switched_off(translation.flags, options)
        return rest


def check_leftovers(context: typer.Context) -> None:
    """Refuse what must be, and then warn of each flag without effect."""
    leftovers: _Leftovers = context.obj
    check_foreign(leftovers.words, leftovers.known_flags)
    for name, reason in leftovers.without_effect.items():
        log.warning(f"{name} has no effect: {reason}")


def warn_of_variables(api_keys: Sequence[str]) -> None:
    without_effect = unused_variables(os.environ)
    if os.environ.get("VLLM_API_KEY", "").strip() not in ("", *api_keys):
        without_effect["VLLM_API_KEY"] = "--api-key or API_KEY gives another key"
    for name, reason in without_effect.items():
        log.warning(f"{name} has no effect: {reason}")


def _vocabulary_of(options: Sequence[Any]) -> dict[str, Meaning]:
    vocabulary: dict[str, Meaning] = {}
    for option in options:
        meaning = Meaning(option.opts[0], "none" if option.is_flag else "one", adds_up=option.multiple)
        vocabulary |= dict.fromkeys(option.opts, meaning)
        vocabulary |= dict.fromkeys(option.secondary_opts, meaning._replace(is_on=False))
    return vocabulary


def _with_model(line: CommandLine) -> CommandLine:
    """The first bare word names the model, unless a flag does."""
    bare = [word for word in line.others if not word.startswith("-")]
    if bare and line.flags.setdefault(_MODEL, bare[:1]) == bare[:1]:
        line.others.remove(bare[0])
    return line


def _with_config_file(line: CommandLine, vocabulary: Vocabulary) -> CommandLine:
    """The command line wins over the file."""
    paths = line.flags.pop("--config", None)
    if not isinstance(paths, list):
        return line
    file = read_config(Path(paths[0]), vocabulary)
    if "--config" in file.flags:
        raise Fatal(f"--config {paths[0]} names another config file; put all flags in one")
    return CommandLine(file.flags | line.flags, file.others + line.others, file.spellings | line.spellings)


def _check_no_flag_took_the_model(flags: Flags) -> None:
    """With MODEL_ID set, a model's name after --api-key would otherwise become a key that anyone can guess."""
    suspects = ["--api-key"] if os.environ.get("MODEL_ID") else ["--api-key", "--served-model-name", "--lora-modules"]
    for flag in suspects:
        if isinstance(values := flags.get(flag), list) and len(values) > 1:
            raise Fatal(f"{flag} takes every word after it, so name the model first: plait serve MODEL {flag} ...")


def _words_of(flags: Flags, vocabulary: Vocabulary) -> Iterator[str]:
    """Those of the flags that are in the vocabulary."""
    for flag, given in flags.items():
        if flag not in vocabulary:
            continue
        if isinstance(given, list):
            yield from (f"{flag}={value}" for value in given)
        elif given:
            yield flag


def _switched_off(flags: Flags, options: Sequence[Any]) -> dict[str, bool]:
    """Most switches have no opposite that typer knows, so their variables would win."""
    return {option.name: False for option in options if option.expose_value and flags.get(option.opts[0]) is False}
