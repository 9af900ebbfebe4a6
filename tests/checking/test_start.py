"""A start on Triton kernels that are wrong, or do not compile."""

import json
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from plait_kernels.interface import KernelsUnavailable
from plait_kernels.variants import DEPENDENT_LAUNCH, REFERENCE
from plait_models.sharding import Ranks
from plait_router.generation import Request
from plait_server.cache.pools import PoolSize
from plait_server.checking import records, start, verify
from plait_server.checking.start import check_at_start
from plait_server.checking.suite import SHORT, Suite
from plait_server.startup.warmup import warm_up
from plait_server.step.runner import Runner
from small_models.in_process import generate, load, tokens_of
from small_models.micro import limits, load_micro
from small_models.targets import PROMPTS, greedy

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from plait_kernels.cuda import cublas

VECTOR_KERNEL = "vector_kernel"  # the default of `linear` for one token


@pytest.fixture
def plant(monkeypatch):
    """`plant(name, fault)` calls `fault(arguments by name)` after each launch of that kernel."""
    faults, launcher = {}, KernelInterface.__getitem__

    def faulty(kernel, grid):
        def launch(*args, **options):
            options = options | dict(DEPENDENT=False, wanted_dependent=options["DEPENDENT"])  # the interpreter has none
            launcher(kernel, grid)(*args, **{name: options[name] for name in options if name != "wanted_dependent"})
            faults.get(kernel.fn.__name__, lambda _: None)(dict(zip(kernel.arg_names, args, strict=False)) | options)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", faulty)
    return faults.__setitem__


def wrong(arguments):
    arguments["out"][..., -1] += 1


def does_not_compile(_):
    raise RuntimeError("ptxas failed\nerror: out of registers")


def head_suite(tmp_path, **settings):
    """Only the output head, for one token."""
    suite = Suite.of(load_micro(tmp_path, **settings), limits())
    suite.kernels.selector.hopper = True
    (head,) = (call for call in suite.calls if call.op == "linear" and not call.takes_prompts)
    return replace(suite, calls=[head], serving=replace(suite.serving, slots=1))


def start_with(suite, tmp_path, ranks=None):
    """The variant that the head then runs as, which must give the right result."""
    check_at_start(suite, ranks or Ranks(), tmp_path / "cache")
    outcome = verify.run_case(suite.cases(SHORT)[0]())
    assert outcome.fault is None
    (variant,) = outcome.variants.values()
    return variant


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_good_kernel_stays_and_nothing_is_said(tmp_path, caplog):
    assert start_with(head_suite(tmp_path), tmp_path).name == "vector"
    assert warnings(caplog) == []


@pytest.mark.parametrize(
    ("fault", "cause"), [(wrong, "differs from the reference by"), (does_not_compile, "error: out of registers")]
)
def test_a_bad_kernel_gives_way_to_cublas_with_one_line(tmp_path, plant, caplog, fault, cause):
    suite = head_suite(tmp_path)
    plant(VECTOR_KERNEL, fault)
    assert start_with(suite, tmp_path).name == "cublas"
    (line,) = warnings(caplog)
    assert "\n" not in line and "linear as vector(" in line and cause in line and "gives way to cublas" in line
    assert suite.kernels.capturable


def test_a_build_without_wgmma_comes_after_cublas(tmp_path, plant, monkeypatch):
    suite = head_suite(tmp_path)
    plant(VECTOR_KERNEL, lambda arguments: "DISABLE_MMA_V3" in os.environ or wrong(arguments))
    monkeypatch.setattr(cublas, "multiply", lambda *_: does_not_compile(None))
    variant = start_with(suite, tmp_path)
    assert (variant.name, variant.wgmma) == ("vector", False)
    assert "DISABLE_MMA_V3" not in os.environ


def test_the_reference_comes_last_and_turns_graphs_off_at_later_starts_too(tmp_path, plant, monkeypatch, caplog):
    plant(VECTOR_KERNEL, wrong)
    monkeypatch.setattr(cublas, "multiply", lambda *args, right=cublas.multiply: -right(*args))
    for _ in range(2):
        suite = head_suite(tmp_path)
        assert start_with(suite, tmp_path) == REFERENCE
        assert not suite.kernels.capturable
    first, second = warnings(caplog)
    assert first == second and "gives way to reference. Steps run without CUDA graphs." in first


def test_dependent_launch_is_given_up_before_any_variant(tmp_path, plant):
    suite = head_suite(tmp_path)
    suite.kernels.selector.prefer({}, dependent=True)
    plant(VECTOR_KERNEL, lambda arguments: arguments["wanted_dependent"] and wrong(arguments))
    variant = start_with(suite, tmp_path)
    assert (variant.name, variant.dependent) == ("vector", False)
    assert suite.kernels.selector.rejected == {DEPENDENT_LAUNCH}


@pytest.mark.parametrize("change", [None, "driver", "triton", "kernels", "device", "shape", "dtype", "kv", "damage"])
def test_a_later_start_checks_again_only_if_something_has_changed(tmp_path, monkeypatch, change):
    def cases_run(suite):
        ran, run_case = [], verify.run_case
        with monkeypatch.context() as patch:
            patch.setattr(verify, "run_case", lambda case: ran.append(case) or run_case(case))
            check_at_start(suite, Ranks(), tmp_path / "cache")
        return len(ran)

    assert cases_run(head_suite(tmp_path)) == 2
    suite, versions = head_suite(tmp_path, dtype="float16" if change == "dtype" else "auto"), records.versions
    if change in ("driver", "triton", "kernels", "device"):
        monkeypatch.setattr(records, "versions", lambda kernels: versions(kernels) | {change: "another"})
    if change == "kv":
        suite.kernels.kv_dtype = torch.int8
    if change == "shape":
        suite = replace(suite, calls=[replace(suite.calls[0], label="another")])
    if change == "damage":
        (path,) = (tmp_path / "cache/checks").iterdir()
        path.write_bytes(path.read_bytes()[:40])
    assert cases_run(suite) == (2 if change else 0)


def test_a_variant_that_raised_gets_another_try_at_the_next_start(tmp_path, plant):
    plant(VECTOR_KERNEL, does_not_compile)
    assert start_with(head_suite(tmp_path), tmp_path).name == "cublas"
    plant(VECTOR_KERNEL, lambda _: None)
    assert start_with(head_suite(tmp_path), tmp_path).name == "vector"


def test_a_full_disk_ends_the_start_and_blames_no_variant(tmp_path, plant):
    suite = head_suite(tmp_path)
    plant(VECTOR_KERNEL, lambda _: Path("/dev/full").write_text("a kernel"))
    with pytest.raises(KernelsUnavailable, match=r"cannot build the kernels: .* No space left"):
        check_at_start(suite, Ranks(), tmp_path / "cache")
    assert not suite.kernels.selector.rejected


def test_no_mamba_case_stands_for_one_with_another_ring(tmp_path):
    def names(draft_size):
        cases = [make() for make in Suite.of(load_micro(tmp_path), limits(draft_size=draft_size)).cases(SHORT)]
        return {case.name for case in cases if case.call.op == "mamba"}

    assert names(0) and names(0).isdisjoint(names(7))


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    suite = head_suite(tmp_path)
    (tmp_path / "cache").write_text("a file")
    assert start_with(suite, tmp_path).name == "vector"
    assert "the next start will check the kernels again" in warnings(caplog)[0]


def test_a_kernel_that_crashes_the_context_is_left_out_of_the_next_start(tmp_path, plant, monkeypatch):
    suite = head_suite(tmp_path)
    with monkeypatch.context() as patch:

        def crash(_):
            patch.setattr(torch, "zeros", lambda *_, **__: does_not_compile(None))
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        plant(VECTOR_KERNEL, crash)
        with pytest.raises(KernelsUnavailable, match=r"crashed the GPU's context.*start again"):
            check_at_start(suite, Ranks(), tmp_path / "cache")
    suite = head_suite(tmp_path)
    suite.kernels.selector.prefer({"another site": REFERENCE}, dependent=False)  # whatever the table
    assert start_with(suite, tmp_path).name == "cublas"


def test_every_shard_gives_up_what_fails_on_one_and_checks_its_successor(tmp_path, plant, monkeypatch):
    """The first shard's kernel is wrong, and the second one's cuBLAS. The shards take turns, for the interpreter."""
    turn, barrier, shard, posted = threading.Lock(), threading.Barrier(2, timeout=60), threading.local(), {}

    def from_everyone(ranks, own):
        posted[ranks.rank] = own.copy() if isinstance(own, dict) else own
        turn.release()
        barrier.wait()
        found = [posted[0], posted[1]]
        barrier.wait()
        turn.acquire()
        return found

    def run(rank):
        shard.rank = rank
        with turn:
            return start_with(suites[rank], tmp_path / str(rank), Ranks(rank, 2))

    suites, multiply = [head_suite(tmp_path) for _ in range(2)], cublas.multiply
    monkeypatch.setattr(start, "from_everyone", from_everyone)
    monkeypatch.setattr(cublas, "multiply", lambda *args: multiply(*args) + shard.rank)
    plant(VECTOR_KERNEL, lambda arguments: shard.rank or "DISABLE_MMA_V3" in os.environ or wrong(arguments))
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run, range(2))
    assert first == second and not first.wgmma


@pytest.mark.parametrize("name", ["hybrid", "cohere2"])
def test_a_model_with_no_variant_left_gives_the_tokens_of_transformers(folders, triton_kernels, name):
    kernels = triton_kernels()
    models = load(folders.target(name), folders.draft(name, "medusa-v2"), 3, kernels)
    with kernels.selector.only_reference():
        updates = generate(models, [Request(prompt, 30) for prompt in PROMPTS], draft_size=3, branches=2)
    assert tokens_of(updates) == [answer[:30] for answer in greedy(name)]


def test_a_warm_up_checks_before_it_captures(tmp_path, plant, monkeypatch):
    models, captured = load_micro(tmp_path), []
    monkeypatch.setattr(Suite, "cases", lambda suite, counts, cases=Suite.cases: cases(suite, counts)[:1])
    plant("embed_kernel", wrong)
    warm_up(models, limits(), captured.append)
    assert len(models.target.kernels.selector.rejected) == 1
    assert captured == []


@pytest.mark.parametrize(("drafter", "draft_size"), [(None, 0), (None, 7), ("medusa-v2", 7), ("eagle", 7)])
def test_the_short_check_launches_every_build_that_graphs_do(folders, triton_kernels, monkeypatch, drafter, draft_size):
    """No kernel runs: a build is told by its name, its constants and the types of its tensors."""

    def note(kernel, grid):
        def launch(*args, **options):
            named = dict(zip(kernel.arg_names, args, strict=False))
            constants = {name: value for name, value in named.items() if name.isupper() or value is None}
            types = {name: value.dtype for name, value in named.items() if torch.is_tensor(value)}
            builds.add(f"{kernel.fn.__name__} {constants} {types} {options}")

        return launch

    kernels, branches, slots = triton_kernels(torch.float16), 3 if drafter else 1, 20
    kernels.mixer_dtype = torch.float16
    models = load(folders.target("hybrid"), drafter and folders.draft("hybrid", drafter), draft_size, kernels)
    monkeypatch.setattr(KernelInterface, "__getitem__", note)
    sample = kernels.sample  # its tokens are used as indices
    monkeypatch.setattr(kernels, "sample", lambda *args, **options: [each.zero_() for each in sample(*args, **options)])
    monkeypatch.setattr("plait_server.checking.suite.PROMPT_STEP_TOKENS", [0])
    wanted = limits(slots, 1280, draft_size, branches)
    wanted.max_total_tokens = 4096

    builds = checked = set()
    for make_case in Suite.of(models, wanted).cases(SHORT):
        make_case().run()
    builds = served = set()
    size = PoolSize(slots, 8, 257, draft_size + 1)
    Runner(models, size, lambda work: SimpleNamespace(result=work()), branches)
    assert len(served) > 15
    assert served - checked == set()


@pytest.mark.slow
def test_every_kernel_of_the_check_is_compiled_ahead_on_other_threads(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "kernel_cases.compile_ahead", tmp_path]
    threads = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))
    assert len(threads["ahead"]) > 10 and all(name.startswith("compile") for name in threads["ahead"])
    assert threads["later"] == []
