"""The subcommands of `plait`."""

import typer

from plait.cli.batch import batch
from plait.cli.bench import bench
from plait.cli.chat import chat
from plait.cli.download import download
from plait.cli.kernels import check, tune
from plait.cli.serve import VersionFlag, router, serve, shard
from plait.cli.serve_command import ServeCommand
from plait.cli.train import train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)


@app.callback()
def _plait(show_version: VersionFlag = False) -> None:
    """An inference server for Granite 4 hybrids and Cohere."""


app.command(cls=ServeCommand, options_metavar="[MODEL] [OPTIONS]")(serve)
app.command(cls=ServeCommand, options_metavar="[MODEL] [OPTIONS]")(download)
app.command()(router)
app.command()(shard)
app.command()(batch)
app.command()(chat)
app.command()(train)
app.command()(check)
app.command()(tune)
app.command()(bench)
