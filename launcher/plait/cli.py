"""The subcommands of `plait`."""

import typer

from plait.bench import bench
from plait.serve import serve
from plait.train import train

app = typer.Typer(
    help="An inference server for Granite 4 hybrids and Cohere.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve)
app.command()(train)
app.command()(bench)
