"""`python -m plait_lab`. Commands import torch themselves, so that the fake shard does without."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from plait_bench.settings import BenchError
from plait_lab.markdown import print_head, print_row
from plait_lab.over_http import LONG, PROMPT, START_SECONDS
from plait_lab.stages.options import BATCHES, PROMPTS, Options, prompt_label, step_label
from plait_lab.stages.plan import choose
from plait_lab.stages.runner import run_stages
from plait_server.settings import Backend, Device, Dtype, Scheme, StateDtype

if TYPE_CHECKING:
    from plait_router.text.tokenizer import Tokenizer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Shape = Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A folder with a config.json.")]
_MEAN_CONTEXT = 288  # of the steps that are timed


@app.command()
def bench(
    shape: Shape,
    stages: Annotated[str, Option(help="Stages or groups, with commas. All by default.")] = "",
    minutes: Annotated[float, Option(min=0.01, max=1440, help="For each group.")] = 9,
    tune_minutes: Annotated[float | None, Option(min=0.01, help="For trials. By default, most of that.")] = None,
    output: Annotated[Path | None, Option(help="The results' folder; bench-results/SHAPE by default.")] = None,
    kernel_table: Annotated[Path | None, Option(exists=True, dir_okay=False, help="One that was tuned before.")] = None,
    device: Device = "cuda",
    dtype: Dtype = "auto",
    state_dtype: StateDtype = "float32",
    kernels: Backend = "auto",
    batch: Annotated[list[int] | None, Option(min=1, help="Rows of a step, and streams. Repeat it.")] = None,
    prompt: Annotated[list[int] | None, Option(min=1, help="Tokens before a timed first token. Repeat it.")] = None,
    context: Annotated[int, Option(min=1, help="Tokens of the other prompts.")] = PROMPT,
    answer: Annotated[int, Option(min=2, help="Tokens of the longest answer.")] = LONG,
    prefill: Annotated[int | None, Option(min=1, help="The server's --max-batch-prefill-tokens.")] = None,
    rounds: Annotated[int, Option(min=1, help="Repeats of a timing.")] = 3,
    start_timeout: Annotated[float, Option(min=0, help="Seconds for a server's start.")] = START_SECONDS,
    quantize: Scheme | None = None,
) -> None:
    """Check, profile, tune and time a shape, in stages. The exit status is 1 if any of them failed."""
    chosen = choose([name.strip() for name in stages.split(",") if name.strip()])
    if not (shape / "config.json").is_file():
        raise BenchError(f"{shape} has no config.json")
    options = Options(
        shape=shape,
        output=output or Path("bench-results", shape.resolve().name),
        device=device,
        dtype=dtype,
        state_dtype=state_dtype,
        kernels=kernels,
        kernel_table=kernel_table,
        batches=tuple(batch or BATCHES),
        prompts=tuple(prompt or PROMPTS),
        context=context,
        answer=answer,
        prefill=prefill,
        rounds=rounds,
        start_timeout=start_timeout,
        tune_minutes=tune_minutes,
        quantize=quantize,
    )
    for each in signal.SIGTERM, signal.SIGHUP:  # unwinding ends the stage in progress
        if signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, lambda number, _: sys.exit(128 + number))
    if not run_stages(chosen, options, minutes):
        raise typer.Exit(1)


@app.command()
def count(shape: Shape, state_dtype: StateDtype = "float32") -> None:
    """Count the launches, bytes and arithmetic of a step on a GPU, which this does not need."""
    from plait_lab.costs import Load, Tracer
    from plait_models.checkpoint import DTYPES, Checkpoint
    from plait_server.cache.pools import PoolSize, count_bytes

    tracer = Tracer(Checkpoint.open(shape), DTYPES[state_dtype])
    loads = [*(Load(rows, _MEAN_CONTEXT) for rows in BATCHES), *(Load(1, 0, tokens) for tokens in PROMPTS)]
    labels = [*map(step_label, BATCHES), *map(prompt_label, PROMPTS), "Verifying 4 tokens, batch 1"]
    print_head("", "Launches", "Weights, GB", "Caches, GB", "GFLOP")
    for label, cost in zip(labels, map(tracer.cost, [*loads, Load(1, _MEAN_CONTEXT, 4)]), strict=True):
        print_row(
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

    print_head("State", "Mean error, first half", "Second half", "Largest")
    for name, errors in state_errors(Checkpoint.open(shape), tokens):
        print_row(name, *(f"{each:.3%}" for each in (*(half.mean() for half in errors.chunk(2)), errors.max())))


@app.command()
def divergence(
    model: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A checkpoint's folder.")],
    prompts: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Score the answers to these.")] = None,
    text: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Or this, not Python's manual.")] = None,
    count: Annotated[int, Option(min=1, help="The most prompts, or passages of the text.")] = 32,
    save_base: Annotated[Path | None, Option(dir_okay=False, help="Write the same for llama-perplexity.")] = None,
) -> None:
    """How far int8 and int4 move the next token's distribution, on the C kernels."""
    from plait_bench.prompt_file import read_prompts
    from plait_lab import divergence as lab
    from plait_models.checkpoint import Checkpoint

    if prompts and text:
        raise typer.BadParameter("give --prompts or --text, not both")
    checkpoint = Checkpoint.open(model)
    tokenizer = _tokenizer_of(model)
    exact = lab.Subject(checkpoint, None)
    if prompts:
        texts = exact.answers(read_prompts(prompts, count), tokenizer)
    else:
        texts = lab.passages(tokenizer, count, text.read_text(errors="replace") if text else lab.PYTHON_MANUAL)
    if save_base:
        lab.save_base(exact, texts, save_base)
    print_head("Scheme", "Weights, MB", "Texts", "Mean KL divergence", "Same top token")
    for scheme in "int8", "int4":
        rounded = lab.Subject(checkpoint, scheme)
        by_token, same = lab.compare(exact, rounded, texts)
        print_row(scheme, f"{rounded.weight_bytes / 1e6:,.1f}", len(texts), f"{by_token.mean():.4f}", f"{same:.1%}")


@app.command()
def host_time(
    model: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A checkpoint's folder.")],
    draft: Annotated[Path | None, Option(exists=True, file_okay=False, help="By default, the bundled one.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="Rows of a step. Repeat it.")] = None,
    steps: Annotated[int, Option(min=1)] = 200,
) -> None:
    """Time the router's and a shard's own work on a step with drafts. This needs no GPU."""
    from plait_lab.host_time import measure
    from plait_router.text.tokenizer_files import load_tokenizer
    from plait_server.settings import ShardSettings
    from plait_server.startup.loading import load

    models, info = load(ShardSettings(model=model, draft=draft, device="cpu"), rank=0)
    if not models.drafter:
        raise BenchError("no draft is bundled for this model; give one with --draft")
    print_head("Rows", "Router, ms", "Shard, ms", "Guesses a row", "Tokens a row")
    for rows in batch or BATCHES:
        print_row(rows, *(f"{each:.2f}" for each in measure(models, info, load_tokenizer(model), rows, steps)))


@app.command()
def kv_error(
    model: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A checkpoint's folder.")],
    tokens: Annotated[int, Option(min=2, help="Of Python's manual. The second half is scored.")] = 2048,
) -> None:
    """How far each --kv-cache-dtype moves the next token's distribution, on the C kernels."""
    from plait_lab.kv_error import kv_errors, manual
    from plait_models.checkpoint import Checkpoint

    text = manual(_tokenizer_of(model), tokens)
    print_head("Value", "Mean KL divergence", "Largest", "Same top token")
    for value, divergences, same in kv_errors(Checkpoint.open(model), text):
        print_row(value, f"{divergences.mean():.2g}", f"{divergences.max():.2g}", f"{same:.1%}")


@app.command()
def agent_replay(url: Annotated[str, typer.Argument(help="A running server.")] = "http://127.0.0.1:3000") -> None:
    """Count the tokens a step while a model edits code, with and without lookups across requests."""
    from plait_lab.agent_replay import replay

    apart, together = (replay(url, share_text=each) for each in (False, True))
    print_head("Lookups", "Tokens", "Tokens a step")
    for name, each in ("Within a request", apart), ("Across requests too", together):
        print_row(name, each.tokens, f"{each.tokens / each.steps:.2f}")
    same = sum(map(str.__eq__, apart.answers, together.answers))
    print(f"\n{same} of {len(apart.answers)} answers are the same.")


@app.command()
def fake_shard(step_ms: float = 0, vocab_size: int = 100_352, port: int = 9300) -> None:
    """Answer `plait router` with random tokens."""
    from plait_lab.fake_shard import FakeShard, start

    server, port = start(FakeShard(step_ms / 1e3, vocab_size), port)
    print(f"Listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


def _tokenizer_of(model: Path) -> "Tokenizer":
    from plait_router.text.tokenizer_files import load_tokenizer

    if (tokenizer := load_tokenizer(model)) is None:
        raise BenchError(f"{model} has no tokenizer.json, which the text needs; pass a checkpoint that has one")
    return tokenizer


if __name__ == "__main__":
    try:
        app()
    except BenchError as error:
        raise SystemExit(f"error: {error}") from None
