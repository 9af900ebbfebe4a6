"""Times steps and first tokens through the router, then finds each figure's share of the hardware's limit."""

from typing import NamedTuple

from plait_kernels.interface import Kernels
from plait_lab import on_device
from plait_lab.costs import Load, Tracer
from plait_lab.markdown import print_head, print_row
from plait_lab.over_http import Timer, serving
from plait_lab.stages.entry import enter
from plait_lab.stages.options import Options, prompt_label, step_label
from plait_lab.stages.results import Results
from plait_models.checkpoint import DTYPES, Checkpoint
from plait_models.decoder import Decoder
from plait_server.startup import loading

_GUESSES = 3


class _Timing(NamedTuple):
    label: str
    load: Load
    seconds: float


def measure(options: Options, results: Results) -> None:
    timings = _time_over_http(options, results)
    target = loading.load(options.shard_settings(), 0)[0].target
    limits = _find_limits(target.kernels, results)
    _compare_with_limits(timings, limits, target, options, results)
    _time_without_router(target, options, results)


def _time_over_http(options: Options, results: Results) -> list[_Timing]:
    longest = max(*options.prompts, options.context + options.answer) + 1
    flags = [*options.serve_flags(), *options.batch_flags(), "--max-total-tokens", str(longest)]
    flags += ["--speculate", "0", "--no-prefix-caching"]
    mean_context = options.context + (options.short_answer + options.answer) // 2
    timings = []

    def note(label: str, load: Load, seconds: float) -> None:
        timings.append(_Timing(label, load, seconds))
        results.add_figure("table", label=label, seconds=seconds)
        print_row(label, f"{seconds * 1e3:.2f}")

    with serving(flags, options.start_timeout) as (url, _):
        timer = Timer(url, Checkpoint.open(options.shape).fields["vocab_size"])
        print_head("", "ms")
        for batch in options.batches:
            seconds = timer.step(batch, options.context, (options.short_answer, options.answer), options.rounds)
            note(step_label(batch), Load(batch, mean_context), seconds)
        for tokens in options.prompts:
            note(prompt_label(tokens), Load(1, 0, tokens), timer.first_token(tokens, options.rounds + 2))
    return timings


def _find_limits(kernels: Kernels, results: Results) -> tuple[float, float]:
    name = on_device.device_name(kernels.device)
    reading, multiplying = on_device.hardware_limits(kernels.device)
    results.update("table", device=name, bytes_per_s=reading, flops_per_s=multiplying)
    print(f"\nOn {name}, which reads {reading / 1e9:,.0f} GB/s and does {multiplying / 1e9:,.0f} GFLOP/s:")
    return reading, multiplying


def _compare_with_limits(
    timings: list[_Timing], limits: tuple[float, float], target: Decoder, options: Options, results: Results
) -> None:
    tracer = Tracer(Checkpoint.open(options.shape), DTYPES[options.state_dtype], options.quantize)
    prefill = options.prefill or on_device.PREFILL
    figures = results.read()["table"]["figures"]
    print_head("", "ms", "Limit, ms", "Share of the limit", "Distinct experts")
    for (label, load, seconds), figure in zip(timings, figures, strict=True):
        experts = None
        if load.context:
            experts = on_device.distinct_experts(target, load.rows, options.context, options.short_answer, prefill)
        least = tracer.cost(load._replace(experts=experts)).least_seconds(*limits)
        figure |= {"limit_s": least, "distinct_experts": experts}
        results.update("table", figures=figures)
        count = f"{experts:.1f}" if experts else ""
        print_row(label, f"{seconds * 1e3:.2f}", f"{least * 1e3:.2f}", f"{least / seconds:.0%}", count)


def _time_without_router(target: Decoder, options: Options, results: Results) -> None:
    answer = 4 * options.short_answer
    prefill = options.prefill or on_device.PREFILL
    plain = on_device.step_seconds(target, 0, options.context, answer, prefill)
    results.add_figure("table", label="Step without the router, batch 1", seconds=plain)
    print(f"\nWithout the router, a step at batch 1 takes {plain * 1e3:.2f} ms.")
    verifying = on_device.step_seconds(target, _GUESSES, options.context, answer, prefill)
    results.add_figure("table", label=f"Verifying {_GUESSES + 1} tokens without the router", seconds=verifying)
    print(f"With {_GUESSES + 1} tokens it takes {verifying / plain:.2f}x that.")


if __name__ == "__main__":
    enter(measure)
