"""Adapters that are written into a model that has already loaded, against peft."""

import pytest
import torch

from plait_kernels.reference.backend import ReferenceKernels
from plait_models.adapter_room import AdapterRoom
from plait_models.adapters import Adapter
from plait_router.generation import Request
from server.test_graphs import SameCallsCapture
from small_models.adapters import ADAPTERS, adapted_greedy
from small_models.in_process import Joined, c_kernels, generate, load, tokens_of
from small_models.targets import NEW_TOKENS, PROMPTS, greedy

slow = pytest.mark.slow


def with_room(folders, name, drafter=None, *, kernels=None, skips_idle=True, **options):
    room = AdapterRoom(kernels or c_kernels(), torch.float32, slots=2, rank=5, skips_idle=skips_idle)
    draft = drafter and folders.draft(name, drafter)
    return room, load(folders.target(name), draft, 3, kernels, adapter_room=room, **options)


def requests_for(*numbers):
    return [Request(prompt, NEW_TOKENS, adapter=number) for number in numbers for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("name", "drafter", "graphs"),
    [
        ("hybrid", "eagle", False),
        pytest.param("hybrid-dense-rope", None, True, marks=slow),
        pytest.param("granite", "medusa-v2", False, marks=slow),
        pytest.param("cohere2", None, False, marks=slow),
        pytest.param("qwen3.5", None, True, marks=slow),
        pytest.param("nemotron-latent", None, False, marks=slow),
    ],
)
def test_adapters_that_come_after_the_capture_and_swap_slots_give_the_tokens_of_peft(folders, name, drafter, graphs):
    room, models = with_room(folders, name, drafter, skips_idle=not graphs)
    capture = SameCallsCapture() if graphs else None
    server = Joined(models, draft_size=3, prefill=23, prefix_cache=True, capture=capture, run_ahead=True)
    for numbers, order in ((1, 2), ["everything", "some"]), ((3, 4), ["some", "everything"]):
        for slot, (number, each) in enumerate(zip(numbers, order, strict=True)):
            room.stage(Adapter(each, folders.adapter(name, each)), number=number, slot=slot)
        answers = [*greedy(name), *(answer for each in order for answer in adapted_greedy(name, each))]
        assert tokens_of(server.generate(*requests_for(0, *numbers))) == answers
    assert server.continued
    assert not graphs or capture.replays


@pytest.mark.parametrize("scheme", ["int8", pytest.param("int4", marks=slow)])
def test_beside_quantized_weights_they_give_the_tokens_of_adapters_that_were_built_in(folders, scheme):
    room, models = with_room(folders, "granite", scheme=scheme)
    adapters = [Adapter(each, folders.adapter("granite", each)) for each in ADAPTERS]
    for slot, adapter in enumerate(adapters):
        room.stage(adapter, number=slot + 1, slot=slot)
    built_in = load(folders.target("granite"), scheme=scheme, adapters=adapters)
    requests = requests_for(0, 1, 2)
    assert tokens_of(generate(models, requests)) == tokens_of(generate(built_in, requests))


@pytest.mark.parametrize("back_end", ["c", "reference", "triton"])
def test_a_block_is_overwritten_in_the_memory_that_a_graph_has_captured(request, back_end):
    if back_end == "triton":
        kernels = request.getfixturevalue("triton_kernels")(torch.float16)
    else:
        kernels = c_kernels() if back_end == "c" else ReferenceKernels(torch.device("cpu"))
    weight = torch.randn(37, 22)
    matrix = kernels.pack(weight)
    address = matrix.data.data_ptr()
    weight[13:35, 3:10] = block = torch.randn(7, 22).T
    kernels.overwrite(matrix, block, row=13, column=3)
    assert matrix.data.data_ptr() == address
    assert torch.equal(kernels.unpack(matrix).data, kernels.unpack(kernels.pack(weight)).data)
