"""What a worker is asked to do, and how that and its outcome cross between processes."""

import io
import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from plait_router.api.body import Body
from plait_router.validation.fields import Fields
from plait_router.validation.served_model import ServedModel

T = TypeVar("T")

NUMBER = struct.Struct("!Q")  # a process id, or the length of the message that follows


@dataclass(frozen=True)
class Task(Generic[T]):
    work: Callable[[ServedModel, Fields], T]  # a module's own function, since it travels by name
    body: Body
    adapters: Mapping[str, int] | None = None  # as they were when it was made, so that all its checks see the same

    def run(self, model: ServedModel) -> T:
        if self.adapters is not None:
            model = model.with_adapters(self.adapters)
        return self.work(model, self.body.fields(model.settings.payload_limit))


@dataclass(frozen=True)
class Outcome(Generic[T]):
    result: T
    compile_seconds: float = 0.0  # that the result's grammar took in the worker


def framed(message: bytes) -> bytes:
    return NUMBER.pack(len(message)) + message


def dump_model(model: ServedModel) -> bytes:
    """What `load_model` builds an equal model from."""
    generator = SimpleNamespace(limits=model.limits, eos_token_ids=model.eos_token_ids)
    return pickle.dumps((generator, model.tokenizer, replace(model.settings, api_key=None, extra_api_keys=())))


def load_model(message: bytes) -> ServedModel:
    return ServedModel(*pickle.loads(message))


def dump_answer(answer: Outcome[Any] | Exception, model: ServedModel) -> bytes:
    _AnswerPickler(file := io.BytesIO(), model).dump(answer)
    return file.getvalue()


def load_answer(message: bytes, model: ServedModel) -> Outcome[Any] | Exception:
    return _AnswerUnpickler(io.BytesIO(message), model).load()


def _held_by_both(model: ServedModel) -> list[object]:
    return [model.tokenizer, model.tokenizer.spelling] if model.tokenizer else []


def _own_copy(index: int) -> object:
    raise NotImplementedError  # only its name travels: `_AnswerUnpickler` puts another function in its place


class _AnswerPickler(pickle.Pickler):
    """Leaves out what the router has already. `persistent_id` would cost a call for every token of a prompt."""

    def __init__(self, file: io.BytesIO, model: ServedModel) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._indices = {id(each): index for index, each in enumerate(_held_by_both(model))}

    def reducer_override(self, value: object) -> Any:
        if id(value) in self._indices:
            return _own_copy, (self._indices[id(value)],)
        return NotImplemented


class _AnswerUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, model: ServedModel) -> None:
        super().__init__(file)
        self._held = _held_by_both(model)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _own_copy.__name__):
            return self._held.__getitem__
        return super().find_class(module, name)
