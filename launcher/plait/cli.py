"""The `plait` command and its subcommands."""

import sys

import typer

from plait.bench import bench
from plait.errors import Fatal
from plait.serve import serve

app = typer.Typer(
    help="An inference server for Granite 4 hybrids and Cohere.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve)
app.command()(bench)


def main() -> None:
    try:
        app(prog_name="plait")
    except Fatal as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
