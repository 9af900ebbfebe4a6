"""A finished run as the JSON document of docs/benchmarking.md."""

from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from plait_bench.comparison import compare
from plait_bench.figures import summarize
from plait_bench.runner import Level, Run

# Users keep these files. Adding a field is free; removing one or changing its meaning raises the version.
FORMAT_VERSION = 1


def build_report(run: Run) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "plait_version": version("plait"),
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": asdict(run.settings),
        "servers": [{"url": server.url, "model": server.model} for server in run.servers],
        "levels": [_level(level, run.settings.repeatable) for level in run.levels],
    }


def failed_requests(report: dict[str, Any]) -> int:
    return sum(result["summary"]["failed"] for level in report["levels"] for result in level["results"])


def _level(level: Level, repeatable: bool) -> dict[str, Any]:
    paired = len(level.rounds) == 2
    return {
        "streams": level.streams,
        "comparison": asdict(compare(level.rounds[0], level.rounds[1], repeatable)) if paired else None,
        "results": [
            {"summary": asdict(summarize(rounds)), "rounds": [asdict(round_) for round_ in rounds]}
            for rounds in level.rounds
        ],
    }
