"""The flags and variables of TGI's launcher that Plait does not act on. None is passed over in silence."""

import difflib
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import Fatal

log = logging.getLogger(__name__)


class _Foreign(NamedTuple):
    reason: str
    refused: bool = False  # to go on would change the output, or leave out something that the user relies on
    switch: bool = False  # it takes no value


_BATCHING = _Foreign("requests join the batch as soon as there is room")
_RENDEZVOUS = _Foreign("shards meet in a private temporary folder")
_PARSER = _Foreign("the chat template chooses the parser")
_ROPE = _Foreign("set rope_parameters in the model's config.json", refused=True)
_WATERMARK = _Foreign("there is no watermarking", refused=True)
_NGROK = _Foreign("run the tunnel beside the server", refused=True)

FOREIGN_FLAGS = {
    "waiting-served-ratio": _BATCHING,
    "max-waiting-tokens": _BATCHING,
    "disable-custom-kernels": _Foreign("see --kernels", switch=True),
    "trust-remote-code": _Foreign("no code from a checkpoint is ever run", switch=True),
    "enable-prefill-logprobs": _Foreign("they are always available", switch=True),
    "usage-stats": _Foreign("none are collected"),
    "prometheus-port": _Foreign("/metrics is on the main port"),
    "shard-uds-path": _RENDEZVOUS,
    "master-addr": _RENDEZVOUS,
    "master-port": _RENDEZVOUS,
    "env": _Foreign("the log names the device and the kernels", switch=True),
    "enable-auto-tool-choice": _PARSER._replace(switch=True),  # vLLM's, as are the next two
    "tool-call-parser": _PARSER,
    "reasoning-parser": _PARSER,
    "rope-scaling": _ROPE,
    "rope-factor": _ROPE,
    "watermark-gamma": _WATERMARK,
    "watermark-delta": _WATERMARK,
    "ngrok": _NGROK._replace(switch=True),
    "ngrok-authtoken": _NGROK,
    "ngrok-edge": _NGROK,
}
FOREIGN_VARIABLES = {
    **{name.upper().replace("-", "_"): each for name, each in FOREIGN_FLAGS.items() if name != "env"},
    "ATTENTION": _Foreign("see --kernels"),
    "LOG_LEVEL": _Foreign("the log has one level"),
}


def check_foreign(arguments: Sequence[str], own_flags: Sequence[str]) -> None:
    """Warn of each one in the environment or among the arguments that `plait serve` left over, or refuse it."""
    found = {
        name: each
        for name, each in FOREIGN_VARIABLES.items()
        if (value := os.environ.get(name)) and not (each.switch and value.lower() in ("0", "false"))
    }
    words = iter(arguments)
    for word in words:
        flag, equals, _ = ("--env" if word == "-e" else word).partition("=")
        if not flag.startswith("-"):
            raise Fatal(f"unexpected argument {word}; name one model, and give each flag one value")
        if (foreign := FOREIGN_FLAGS.get(flag.removeprefix("--"))) is None:
            near = difflib.get_close_matches(flag, own_flags, n=1, cutoff=0.75)
            raise Fatal(f"there is no flag {flag}; {f'did you mean {near[0]}?' if near else 'see --help'}")
        if not foreign.switch and not equals and next(words, "--").startswith("--"):
            raise Fatal(f"{flag} needs a value")
        found[flag] = foreign
    for name, foreign in found.items():
        if foreign.refused:
            raise Fatal(f"{name} is not supported; {foreign.reason}")
    for name, foreign in found.items():
        log.warning(f"{name} has no effect: {foreign.reason}")
