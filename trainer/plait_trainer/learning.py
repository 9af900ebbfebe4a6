"""The optimizer's loop, and the checkpoint that lets it go on after a kill."""

import json
import time
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from plait_models.decoder import Decoder
from plait_trainer.corpus import Corpus, Sample
from plait_trainer.errors import TrainError
from plait_trainer.files import write_tensors
from plait_trainer.lesson import Lesson, column_chances
from plait_trainer.progress import Advance
from plait_trainer.statistics import Statistics
from plait_trainer.students import Student, Tensors

FORMAT_VERSION = 1
_LESSON_TOKENS = {"cpu": 1024, "cuda": 8192}
_WARM_UP_STEPS = 20
_CHECKPOINTS = 20  # in a run, but at least one every five minutes


class Learner:
    def __init__(self, student: Student, target: Decoder, corpus: Corpus, checkpoint: Path, budget: float) -> None:
        """The learning rate falls to zero over `budget` seconds."""
        self._student, self._target, self._corpus = student, target, corpus
        self._checkpoint, self._budget = checkpoint, budget
        self.seconds, self.steps, self.tokens = 0.0, 0, 0
        first = student.first_parameters()
        self._parameters = {name: tensor.to(target.kernels.device).requires_grad_() for name, tensor in first.items()}
        matrices, vectors = ([p for p in self._parameters.values() if p.dim() == dims] for dims in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        self.statistics = self._restore() if checkpoint.exists() else Statistics.measure(corpus.shuffled(), target)
        self._chances = column_chances(self.statistics.counts)

    def weights(self) -> Tensors:
        return self._student.weights(self._parameters, self.statistics)

    def learn(self, until: float, advance: Advance) -> None:
        """Learn until `seconds` reaches `until`."""
        lessons, saved, now = self._lessons(), self.seconds, time.monotonic()
        while self.seconds < until:
            loss = self._step(next(lessons))
            before, now = now, time.monotonic()
            self.seconds += now - before
            if self.seconds >= min(until, saved + min(self._budget / _CHECKPOINTS, 300)):
                self._save()
                saved = self.seconds
            advance(now - before, f"Learning: {self.tokens:,} tokens, loss {loss:.2f}")

    def _lessons(self) -> Iterator[Lesson]:
        samples: list[Sample] = []
        while True:
            for sample in self._corpus.shuffled():
                samples.append(sample)
                if sum(len(each.tokens) for each in samples) >= _LESSON_TOKENS[self._target.kernels.device.type]:
                    yield Lesson(samples, self._target, self._chances)
                    samples = []

    def _step(self, lesson: Lesson) -> float:
        self.steps, self.tokens = self.steps + 1, self.tokens + len(lesson.rows(0))
        peak = self._student.learning_rate * (1024 / self._target.config.hidden_size) ** 0.5
        for group in self._optimizer.param_groups:
            group["lr"] = peak * min(1, self.steps / _WARM_UP_STEPS) * (1 - self.seconds / self._budget)
        loss = self._student.loss(self.weights(), lesson, self.statistics)
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0).isfinite():
            raise TrainError(f"the gradient is not finite at step {self.steps}; try another --dtype")
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def _save(self) -> None:
        tensors = {f"statistics/{name}": tensor for name, tensor in vars(self.statistics).items()} | self._parameters
        for name, parameter in self._parameters.items():
            tensors |= {f"{key}/{name}": tensor for key, tensor in self._optimizer.state[parameter].items()}
        progress = {"seconds": self.seconds, "steps": self.steps, "tokens": self.tokens}
        write_tensors(self._checkpoint, tensors, {"format_version": str(FORMAT_VERSION), "done": json.dumps(progress)})

    def _restore(self) -> Statistics:
        try:
            with safe_open(self._checkpoint, "pt", str(self._target.kernels.device)) as file, torch.no_grad():
                if (version := file.metadata()["format_version"]) != str(FORMAT_VERSION):
                    raise TrainError(f"{self._checkpoint} has format version {version}; upgrade Plait")
                self.seconds, self.steps, self.tokens = json.loads(file.metadata()["done"]).values()
                for name, parameter in self._parameters.items():
                    parameter.copy_(file.get_tensor(name))
                    state = {key: file.get_tensor(f"{key}/{name}").clone() for key in ("step", "exp_avg", "exp_avg_sq")}
                    self._optimizer.state[parameter] = state
                return Statistics(*(file.get_tensor(f"statistics/{each.name}").clone() for each in fields(Statistics)))
        except (SafetensorError, OSError, KeyError) as error:
            raise TrainError(f"{self._checkpoint} is damaged; delete it to learn from the start") from error
