"""Real steps on fake tensors of a device that is not the CPU, with the Triton kernels' launches stubbed.

On a CPU nothing shows a tensor that was left on the host, or a result that a step reads. On a GPU the first is a crash,
and the second a stall or a failed capture. Fake `cuda` tensors need a CUDA build of torch, so these are `lazy` ones.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from plait_models.adapter_room import AdapterRoom
from plait_models.checkpoint import Checkpoint
from plait_models.sharding import Ranks
from plait_models.weights import RandomWeights
from plait_router.generation import Request
from plait_router.speculation.adaptive import AdaptivePolicy
from plait_server.step import runner, tail
from plait_server.step.results import download
from small_models.in_process import ErraticRouter, Joined

pytest.importorskip("triton")

DEVICE = torch.device("lazy", 0)
SHAPE = Path(__file__).parents[2] / "benchmarks/shapes/granite-4.0-h-tiny"
PROMPT = tuple(range(300))
DRAFTS = {
    "medusa": dict(medusa_num_heads=3, medusa_num_layers=1, version="2"),
    "eagle": dict(
        model_type="llama",
        hidden_size=1536,
        intermediate_size=2048,
        num_attention_heads=12,
        num_key_value_heads=4,
        num_hidden_layers=1,
        vocab_size=100352,
        max_position_embeddings=4096,
    ),
}


def download_zeros(tensor):
    download(tensor)
    return lambda: SimpleNamespace(numpy=lambda: np.zeros(tensor.shape, np.int32))


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Loads two layers of a published shape onto the fake device, counts launches, and notes the steps' shapes."""
    from triton.runtime.jit import KernelInterface

    from plait_kernels.cuda import backend

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            launches[kernel.fn.__name__] += 1
            for name, value in [*zip(kernel.arg_names, arguments, strict=False), *options.items()]:
                if torch.is_tensor(value) and value.device != DEVICE:
                    # Not an `Exception`, so that no other variant can take over.
                    pytest.fail(f"{kernel.fn.__name__} got {name} on {value.device}")

        return launch

    def load_fake(drafter=None, adapter_slots=0):
        whole = Checkpoint.open(SHAPE)
        short = replace(whole, fields=whole.fields | dict(num_hidden_layers=2, layer_types=["mamba", "attention"]))
        kernels = backend.TritonKernels(DEVICE, whole.dtype)
        room = (
            AdapterRoom(kernels, whole.dtype, slots=adapter_slots, rank=16, skips_idle=False) if adapter_slots else None
        )
        target = short.load_target(kernels, Ranks(), whole.dtype, random_weights=True, adapter_room=room)
        if drafter is None:
            return runner.Models(target)
        return runner.Models(target, Checkpoint(tmp_path, DRAFTS[drafter]).load_draft(target, 3, random_weights=True))

    def noted_tail(self, inputs, *arguments, **options):
        shapes.append(inputs.shape)
        return run_tail(self, inputs, *arguments, **options)

    launches, shapes, run_tail = Counter(), [], tail.Tail.run
    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    monkeypatch.setattr(backend, "find_hardware", lambda *_: backend.Hardware(gpu=-1, architecture=9, processors=132))
    monkeypatch.setattr(RandomWeights, "_open", lambda _, name, shape: torch.empty(shape))
    monkeypatch.setattr(FakeTensorMode, "may_turn_const", lambda *_: False)  # or it computes with one-element tensors
    monkeypatch.setattr(runner, "download", download_zeros)
    monkeypatch.setattr(tail, "download", download_zeros)
    monkeypatch.setattr(tail.Tail, "run", noted_tail)
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield SimpleNamespace(load=load_fake, launches=launches, shapes=shapes)


def run_erratically(models, capture=None):
    requests = [Request(PROMPT[:12], 3, temperature=1, top_p=0.9, seed=0)] * 3
    ErraticRouter(models, requests, [[0] * 3] * 3, size=4, capture=capture).generate()


@pytest.mark.parametrize(
    ("drafter", "padded"),
    [
        (None, True),
        ("medusa", False),
        ("eagle", True),
        pytest.param(None, False, marks=pytest.mark.slow),
        pytest.param("medusa", True, marks=pytest.mark.slow),
        pytest.param("eagle", False, marks=pytest.mark.slow),
    ],
)
def test_trees_and_several_prompts_stay_on_the_device_and_read_nothing(fake, drafter, padded):
    run_erratically(fake.load(drafter), (lambda work: work) if padded else None)
    assert any(shape.trees for shape in fake.shapes)
    assert any(len(shape.prefills) > 1 for shape in fake.shapes)
    assert any(shape.draft_depth for shape in fake.shapes) == bool(drafter)
    assert fake.launches.total() > 10 * len(fake.shapes)


def test_running_ahead_and_checkpoints_stay_on_the_device_and_read_nothing(fake):
    server = Joined(fake.load(), prefill=512, prefix_cache=True, run_ahead=True)
    server.generate(Request(PROMPT, 18))
    (update,) = server.generate(Request((*PROMPT, *[0] * 18, 1), 1))
    assert update.usage.cached_tokens == len(PROMPT) + 17
    assert server.continued > 0


def test_an_adapter_that_comes_later_is_written_on_the_device(fake):
    models = fake.load(adapter_slots=2)
    server = Joined(models)
    adapter = Mock(factors=lambda module, outputs, inputs, **_: (torch.empty(8, inputs), torch.empty(outputs, 8)))
    room = models.target.adapter_room
    room.checks.clear()  # they read values
    room.stage(adapter, number=7, slot=1)
    (update,) = server.generate(Request(PROMPT[:5], 2, adapter=7))
    assert len(update.tokens) == 2
    assert all(shape.adapted for shape in fake.shapes)


def test_a_prompts_embeddings_reach_the_device(fake):
    request = Request((-1, -2, -3), 2, embeddings=bytes(3 * 4 * 1536))
    (update,) = Joined(fake.load("eagle"), prefill=2, draft_size=1).generate(request)
    assert len(update.tokens) == 2


@pytest.mark.parametrize("padded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_drafts_penalties_masks_and_logprobs_run_ahead_on_the_device_and_read_nothing(fake, padded):
    settings = dict(policy=AdaptivePolicy(4, 3, "cuda"), draft_size=4, branches=3, run_ahead=True)
    server = Joined(fake.load("medusa"), capture=(lambda work: work) if padded else None, **settings)
    plain = Request((0,) * 4, 12, temperature=1)
    server.generate(
        replace(plain, presence_penalty=1, logit_bias={3: 1}, min_p=0.1, logprobs=2),
        replace(plain, max_tokens=2, allowed=b"\x0f", bad_words=((2,),), prompt_logprobs=1),
        replace(plain, max_tokens=2, logprobs=0, logprob_token_ids=(5,)),
    )
    assert any(shape.lookup and shape.trees and shape.penalized and shape.scored for shape in fake.shapes)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda hidden, _: hidden + torch.ones(hidden.shape), RuntimeError, "different devices|same device"),
        (lambda hidden, _: hidden.sum().item(), DataDependentOutputException, None),
        (lambda hidden, _: hidden[0].tolist(), DataDependentOutputException, None),
        (lambda hidden, target: target.logits(hidden.cpu(), None), pytest.fail.Exception, "got .* on cpu"),
    ],
    ids=["mixed devices", "item", "tolist", "a launch with a host tensor"],
)
def test_a_fault_planted_in_a_step_is_caught(fake, fault, error, message):
    models = fake.load()
    with pytest.raises(error, match=message):
        run_erratically(replace(models, watcher=lambda _, hidden: fault(hidden, models.target)))
