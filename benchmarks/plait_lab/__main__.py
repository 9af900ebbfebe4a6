"""`python -m plait_lab`. Commands import torch themselves, so that the fake shard does without."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from plait_bench.settings import BenchError
from plait_server.settings import Device, StateDtype

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Shape = Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A folder with a config.json.")]
_BATCHES, _PROMPTS = (1, 8, 32, 128), (128, 1024, 8000)
_MEAN_CONTEXT = 288  # of the steps that are timed


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _head(*cells: str) -> None:
    print()
    _row(*cells)
    print("|---" * len(cells) + "|")


def _loads(batches: Iterable[int], prompts: Iterable[int]) -> list[str]:
    return [*(f"Step, batch {each}" for each in batches), *(f"First token, prompt of {each:,}" for each in prompts)]


@app.command()
def bench(
    shape: Shape,
    state_dtype: StateDtype = "float32",
    device: Device = "cuda",
    batch: list[int] | None = None,
    prompt: list[int] | None = None,
) -> None:
    """Time a shape through the router, check it against the reference, and print each figure's share of the limit."""
    import torch

    from plait_lab import agreement, on_device, over_http
    from plait_lab.costs import Load, Tracer
    from plait_models.checkpoint import DTYPES, Checkpoint
    from plait_server import startup
    from plait_server.settings import ShardSettings

    checkpoint, batches, prompts = Checkpoint.open(shape), batch or _BATCHES, prompt or _PROMPTS
    flags = ["--model-id", shape, "--device", device, "--state-dtype", state_dtype, "--max-batch-size", max(batches)]
    flags += ["--max-total-tokens", max(*prompts, over_http.PROMPT + over_http.LONG) + 1, "--speculate", 0]
    with over_http.serving([*flags, "--random-weights", "--no-prefix-caching"]) as (url, start):
        timer = over_http.Timer(url, checkpoint.fields["vocab_size"])  # first, so that a cold start is cold
        times = [*map(timer.step, batches), *map(timer.first_token, prompts)]

    settings = ShardSettings(model=shape, random_weights=True, speculate=0, device=device, state_dtype=state_dtype)
    target = startup.load(settings, 0)[0].target
    kernels, tracer = target.kernels, Tracer(checkpoint, DTYPES[state_dtype])
    experts = [on_device.distinct_experts(target, each) for each in batches]
    plain, verifying = (on_device.step_seconds(target, guesses) for guesses in (0, 3))
    del target
    limits, agreements = on_device.hardware_limits(kernels.device), agreement.check(checkpoint, kernels)

    name = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "the CPU"
    print(f"{shape.name} on {name}, which reads {limits[0] / 1e9:,.0f} GB/s and does {limits[1] / 1e9:,.0f} GFLOP/s")
    for case, found in agreements.items():
        print(f"Against the reference, {case}: {found}: {'passed' if found.holds else 'FAILED'}")
    if not all(found.holds for found in agreements.values()):
        raise BenchError("the kernels disagree with the reference, so their speed is of no interest")
    loads = [Load(rows, _MEAN_CONTEXT, experts=count) for rows, count in zip(batches, experts, strict=True)]
    loads += [Load(1, 0, tokens) for tokens in prompts]
    _head("", "ms", "Limit, ms", "Share of the limit", "Distinct experts")
    for label, load, seconds in zip(_loads(batches, prompts), loads, times, strict=True):
        least, count = tracer.cost(load).least_seconds(*limits), f"{load.experts:.1f}" if load.experts else ""
        _row(label, f"{seconds * 1e3:.2f}", f"{least * 1e3:.2f}", f"{least / seconds:.0%}", count)
    print(f"\nThe server started in {start:.0f} s; with speculation it captures more graphs.")
    print(
        f"Without the router, a step at batch 1 takes {plain * 1e3:.2f} ms, and {verifying / plain:.2f}x with 4 tokens."
    )


@app.command()
def count(shape: Shape, state_dtype: StateDtype = "float32") -> None:
    """Count the launches, bytes and arithmetic of a step on a GPU, which this does not need."""
    from plait_lab.costs import Load, Tracer
    from plait_models.checkpoint import DTYPES, Checkpoint
    from plait_server.pools import PoolSize, count_bytes

    tracer = Tracer(Checkpoint.open(shape), DTYPES[state_dtype])
    loads = [*(Load(rows, _MEAN_CONTEXT) for rows in _BATCHES), *(Load(1, 0, tokens) for tokens in _PROMPTS)]
    labels = [*_loads(_BATCHES, _PROMPTS), "Verifying 4 tokens, batch 1"]
    _head("", "Launches", "Weights, GB", "Caches, GB", "GFLOP")
    for label, cost in zip(labels, map(tracer.cost, [*loads, Load(1, _MEAN_CONTEXT, 4)]), strict=True):
        _row(
            label, cost.launches, *(f"{each / 1e9:,.2f}" for each in (cost.weight_bytes, cost.cache_bytes, cost.flops))
        )
    layers, kernels = tracer.target.layers, tracer.target.kernels
    plain, drafted = (count_bytes(layers, PoolSize(1, 0, 0, width), kernels) / 2**20 for width in (1, 4))
    print(f"\nA request's Mamba states and rings take {plain:.1f} MiB, and {drafted:.1f} MiB with drafts of 3.")


@app.command()
def state_error(shape: Shape, tokens: int = 1024) -> None:
    """How far states of 16 bits move the last layer's output, on the reference kernels."""
    from plait_lab.state_error import state_errors
    from plait_models.checkpoint import Checkpoint

    _head("State", "Mean error, first half", "Second half", "Largest")
    for name, errors in state_errors(Checkpoint.open(shape), tokens):
        _row(name, *(f"{each:.3%}" for each in (*(half.mean() for half in errors.chunk(2)), errors.max())))


@app.command()
def fake_shard(step_ms: float = 0, vocab_size: int = 100_352, port: int = 9300) -> None:
    """Answer `plait router` with random tokens."""
    from plait_lab.fake_shard import FakeShard, start

    server, port = start(FakeShard(step_ms / 1e3, vocab_size), port)
    print(f"Listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    try:
        app()
    except BenchError as error:
        raise SystemExit(f"error: {error}") from None
