"""Prints a report for people. It reads only the JSON document, so the two cannot disagree."""

from collections.abc import Iterator
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

# The label, the summary's field, the statistic if that field is a spread, and the comparison's field.
_ROWS = [
    ("First token, median (ms)", "time_to_first_token_s", "median", "time_to_first_token"),
    ("First token, p95 (ms)", "time_to_first_token_s", "p95", None),
    ("Per token, median (ms)", "time_per_output_token_s", "median", "time_per_output_token"),
    ("Per token, p95 (ms)", "time_per_output_token_s", "p95", None),
    ("Longest gap (ms)", "longest_gap_s", None, None),
    ("Throughput (tokens/s)", "throughput_tokens_per_s", None, "throughput"),
    ("Tokens per step", "tokens_per_step", None, "tokens_per_step"),
    ("Prompt tokens, mean", "mean_prompt_tokens", None, None),
    ("  of them cached", "mean_cached_tokens", None, None),
    ("Output tokens, mean", "mean_completion_tokens", None, None),
]


def print_report(report: dict[str, Any], file: TextIO) -> None:
    console = Console(file=file, markup=False, emoji=False, highlight=False)  # it prints what servers sent
    for name, server in zip("AB", report["servers"], strict=False):
        console.print(f"{name}: {server['model']} at {server['url']}", soft_wrap=True)
    for level in report["levels"]:
        console.print(_table(level))
        for note in _notes(level):
            console.print(note, soft_wrap=True)


def _table(level: dict[str, Any]) -> Table:
    summaries = [result["summary"] for result in level["results"]]
    comparison = level["comparison"]
    table = Table("1 stream" if level["streams"] == 1 else f"{level['streams']} streams", box=box.SIMPLE_HEAD)
    for name in "AB"[: len(summaries)]:
        table.add_column(name, justify="right")
    if comparison:
        table.add_column("A's speedup (95% CI)")
    for label, field, statistic, ratio in _ROWS:
        values = [summary[field] for summary in summaries]
        if statistic:
            values = [None if spread is None else spread[statistic] for spread in values]
        if any(value is not None for value in values):
            scale = 1000 if label.endswith("(ms)") else 1
            cells = ["-" if value is None else f"{value * scale:,.2f}" for value in values]
            if comparison and ratio:
                cells.append(_speedup(comparison[ratio]))
            table.add_row(label, *cells)
    table.add_row("Failed requests", *(f"{summary['failed']} of {summary['requests']}" for summary in summaries))
    return table


def _speedup(speedup: dict[str, Any] | None) -> str:
    if speedup is None:
        return "-"
    interval = "one round" if speedup["low"] is None else f"{speedup['low']:.3f} to {speedup['high']:.3f}"
    return f"{speedup['ratio']:.3f}x ({interval})"


def _notes(level: dict[str, Any]) -> Iterator[str]:
    if level["comparison"]:
        match level["comparison"]["outputs"]:
            case None:
                yield "Outputs were not compared: sampled requests need --seed for that."
            case {"compared": 0}:
                yield "Outputs were not compared: no pair of answers both had text, or both had token ids."
            case {"compared": compared, "same": same}:
                yield f"Same output in {same} of {compared} pairs."
    for name, result in zip("AB", level["results"], strict=False):
        summary = result["summary"]
        for error, count in summary["errors"].items():
            yield f"{name}: {count} failed: {error}"
        if count := summary["without_usage"]:
            yield f"{name}: no usage in {count} of the answers; their chunks were counted as tokens, which may be low."
        if count := summary["untimed"]:
            yield f"{name}: {count} of the answers came all at once: no time per token, and a late first token."
