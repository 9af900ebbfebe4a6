"""What the last release offered still works. `released.json` is its listing, which `surface.py` made."""

import ast
import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from compat import surface
from plait_compat import table
from plait_compat.renaming import OldMember
from plait_kernels.quantization import Quantized, quantize
from plait_proto import shard_pb2 as pb
from plait_server.cache.pools import PoolSize

pytest.importorskip("triton")

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())

# Internal names that were neither moved nor renamed: their work is done in another way.
REMOVED = {
    "plait.options:BatchFlags",
    "plait.options:CommonFlags",
    "plait.options:HttpFlags.chat_template",
    "plait.options:HttpFlags.tokenizer_config_path",
    "plait.options:ShardFlags",
    "plait.plans:Fetched",
    "plait.plans:begin",
    "plait.plans:hostname",
    "plait.plans:run_router",
    "plait.plans:shard_settings",
    "plait.supervisor:Patience",
    "plait.supervisor:Plan",
    "plait_kernels.cuda.attention:attend_prefill",
    "plait_kernels.cuda.experts_few:MAX_TOKENS",
    "plait_kernels.cuda.experts_grouped:run_experts",
    "plait_kernels.cuda.keep:keep_pages",
    "plait_kernels.cuda.keep:keep_rings",
    "plait_kernels.cuda.linear:choose_tiles",
    "plait_kernels.cuda.linear:project",
    "plait_router.api.body:with_body",
    "plait_router.api.openai.messages:FunctionCall.for_template",
    "plait_router.api.openai.messages:Message.for_template",
    "plait_router.api.openai.messages:ToolSpec.for_template",
    "plait_router.api.openai.messages:ToolSpec.tool",
    "plait_router.api.openai.messages:conversation",
    "plait_router.cache.memory:Memory.close",
    "plait_router.cache.memory:Memory.open",
    "plait_router.cache.memory:Memory.save_state",
    "plait_router.cache.memory:Memory.share_last_page",
    "plait_router.completion:Completion.followed_from",
    "plait_router.recovery:Recovery.convict",
    "plait_router.seats:Lane.can_be_followed",
    "plait_router.seats:Seat.can_continue",
    "plait_router.seats:Seat.decoding",
    "plait_router.seats:Seat.followers",
    "plait_router.tools.parser:json_types",
    "plait_server.penalties:Penalties",
    "plait_server.sequences:Slot.first_sample",
    "plait_server.sequences:Slot.penalties",
    "plait_server.sequences:Row.result",  # the rows of the old `Sequences` have it
}

# Internal functions and constructors that are still found, but take other arguments.
RESHAPED = {
    "plait.options:HttpFlags()",
    "plait.supervisor:run",
    "plait_kernels.cpu.packing:PanelMatrix()",
    "plait_kernels.cuda.attention:attend_decode",
    "plait_kernels.cuda.candidates:candidates",
    "plait_kernels.cuda.conv:convolve",
    "plait_kernels.cuda.cutoff:cutoff",
    "plait_kernels.cuda.experts_few:feed_forward",
    "plait_kernels.cuda.flash_attn:load_flash_attention",
    "plait_kernels.cuda.kv_store:store_kv",
    "plait_kernels.cuda.linear:Tiles()",
    "plait_kernels.cuda.linear:linear",
    "plait_kernels.cuda.linear:prepare_input",
    "plait_kernels.cuda.norms:embed",
    "plait_kernels.cuda.norms:normalize",
    "plait_kernels.cuda.sampling:sample",
    "plait_kernels.cuda.ssm:scan",
    "plait_kernels.cuda.ssm:verify",
    "plait_lab.__main__:bench",
    "plait_models.decoder:Layer.forward",  # a protocol, which every old layer still meets
    "plait_router.cache.memory:Lease()",
    "plait_router.cache.memory:Memory.advance",
    "plait_router.seats:Lane()",
    "plait_router.seats:Seat()",
    "plait_router.startup:Session()",
    "plait_server.inputs:Inputs()",
    "plait_server.scoring:score_samples",
    "plait_server.sequences:Row()",
    "plait_server.sequences:Slot()",
    "plait_server.shaping:shaped_logits",
}


def take(place):
    """As a user's program would. Returns Plait's warnings too."""
    module, name = place.split(":")
    program = {"__name__": "program"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        exec(compile(f"from {module} import {name}", "program.py", "exec"), program)
    return program[name], [each for each in caught if " is now " in str(each.message)]


def takes_old_calls(old, new):
    """Each old argument has its name, its position and its default, and no new one is required."""
    if old is None or new is None:
        return old is None
    new = {word.strip("*="): word for word in new.split()}
    positional = [name for name, word in new.items() if not word.startswith("*")]
    given = set()
    for index, word in enumerate(old.split()):
        name = word.strip("*=")
        if name not in new:
            return False
        if new[name].startswith("*") and table.ARGUMENTS.get(name) in new:
            name = table.ARGUMENTS[name]
        if not word.startswith("*") and positional[index : index + 1] != [name]:
            return False
        if not word.endswith("="):
            given.add(name)
    return all(name in given or word.endswith("=") for name, word in new.items())


def differences(place, old):
    try:
        found, _ = take(place)
    except ImportError:
        return [place]
    new = surface.describe(found)
    if not isinstance(old, dict):
        return [] if takes_old_calls(old, new) else [place]
    delegated = {name for name in old if isinstance(vars(found).get(name), OldMember) and new[name] is None}
    broken = [name for name in old.keys() - delegated if name not in new or not takes_old_calls(old[name], new[name])]
    return [f"{place}.{name}".replace(".(", "(") for name in broken]


def test_every_released_name_takes_its_old_arguments_and_keeps_its_members():
    found = {each for place, old in RELEASED["python"].items() for each in differences(place, old)}
    assert found == REMOVED | RESHAPED  # a new argument goes last, with a default; a moved name goes in the table


def test_every_flag_variable_route_metric_and_make_target_is_still_there():
    assert sorted(set(RELEASED["interfaces"]) - set(surface.interfaces())) == []


def test_a_name_warns_its_user_exactly_if_it_is_no_longer_defined_in_its_old_place():
    today = surface.python_names()
    for place in RELEASED["python"].keys() - REMOVED:
        _, caught = take(place)
        expected = set() if place in today else {(DeprecationWarning, "program.py", place.replace(":", "."))}
        assert {(each.category, each.filename, str(each.message).split()[0]) for each in caught} == expected, place


def test_an_old_member_is_one_that_the_class_no_longer_has_and_stands_for_one_that_it_has():
    for place, renamed in table.MEMBERS.items():
        owner, _ = take(place)
        members = surface.members(owner)
        assert {new.split(".")[0] for new in renamed.values()} <= members.keys(), place
        assert not renamed.keys() & {*surface.set_on_self(owner), *owner.__annotations__}, place


def old_places_in(source, today):
    """Those that it imports. The warnings, which are errors in these tests, and mypy find the old members."""
    modules = {place.split(":")[0] for place in today}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names if each.name in table.MODULES and not exists(each.name))
            case ast.ImportFrom(str(module), names):
                for each in names:
                    path = f"{module}.{each.name}"
                    is_old_module = path in table.MODULES and not exists(path)
                    is_in_old_module = module in table.MODULES and module not in modules and not exists(path)
                    is_the_table = module.startswith("plait_compat")
                    if is_old_module or is_in_old_module or is_the_table or f"{module}:{each.name}" in table.NAMES:
                        yield path


def exists(module):
    path = module.replace(".", "/")
    return any(surface.ROOT.glob(f"*/{path}.py")) or any(surface.ROOT.glob(f"*/{path}/__init__.py"))


def test_nothing_of_ours_uses_an_old_place():
    today = surface.python_names()
    sources = {}
    for pattern in "*/plait*/**/*.py", "tests/**/*.py", "integration-tests/*.py":
        sources |= {
            path: path.read_text()
            for path in surface.ROOT.glob(pattern)
            if "compat" not in path.relative_to(surface.ROOT).parts
        }
    for path in [surface.ROOT / "README.md", *surface.ROOT.glob("docs/**/*.md")]:
        sources[path] = "\n".join(re.findall(r"^from plait\S* import [\w, ]+$", path.read_text(), re.MULTILINE))
    assert [f"{path}: {old}" for path, source in sources.items() for old in old_places_in(source, today)] == []


OLD_PROGRAM = """
from plait_router.capacity import *
from plait_router.completion import Completion
from plait_router.generation import Request
from plait_router.metrics import Metrics
from plait_router.scheduler import Load, Scheduler
from plait_router.tally import Tally
from plait_router.text.output import Output

tally = Tally()
Metrics(Load, tally=tally)
scheduler = Scheduler(Capacity(2, 9, 16, 64), tally=tally)
request = Request([1, 2, 3], 4)
scheduler.add(completion=Completion(request, Output(request, None, frozenset())))
assert scheduler.plan().rows[0].chunk.tokens == [1, 2, 3]
assert scheduler.tally is tally
assert scheduler.memory.pages.available == 8
assert scheduler.memory.find([1, 2, 3], ()).length == 0
scheduler.tally = None
assert scheduler.stats is None
"""


def test_the_old_sequences_read_the_result_that_their_caller_puts_in_a_row():
    Sequences, [warning, *_] = take("plait_server.sequences:Sequences")
    assert str(warning.message).endswith("is now plait_server.step.sequences.Sequences")
    sequences = Sequences(PoolSize(1, 4, 4, 4), vocab_size=10)
    prompt = pb.Row(new_pages=[0], chunk=pb.Chunk(tokens=[1, 2]))
    [row] = sequences.begin(pb.StepRequest(admissions=[pb.Admission()], rows=[prompt])).rows
    row.result.MergeFrom(pb.RowResult(sampled=[7], next_draft=pb.Draft(tokens=[8], parents=[0])))
    verdict = pb.Verdict(step=0, slots=[0], nodes=[0])
    [row] = sequences.begin(pb.StepRequest(number=1, verdicts=[verdict], rows=[pb.Row(own_draft=1)])).rows
    assert (row.start, row.tokens) == (2, [7, 8])


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_8_bit_weights_need_no_format(scheme):
    weight = quantize(torch.linspace(-1, 1, 256).view(4, 64), scheme)
    values, scales = weight
    assert torch.equal(Quantized(values, scales).widen(), weight.widen())


def test_a_program_of_the_release_runs_and_is_told_each_new_name():
    """In a process of its own, where an old place is the first thing imported."""
    result = subprocess.run([sys.executable, "-c", OLD_PROGRAM], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    told = re.findall(r"^<string>:\d+: DeprecationWarning: \S+\.(\S+) is now (\S+)$", result.stderr, re.MULTILINE)
    assert set(told) >= {
        ("Completion", "plait_router.scheduler.sequence.SequenceState"),
        ("__init__(tally=)", "stats="),
        ("add(completion=)", "sequence="),
        ("memory", "cache"),
    }
