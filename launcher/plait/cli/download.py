"""`plait download`: fetches what `plait serve` would, and ends."""

import typer

from plait.cli.flags import with_config
from plait.cli.serve_command import check_leftovers
from plait_engine.config import EngineConfig

_SETTINGS = [
    "model_id",
    "revision",
    "huggingface_hub_cache",
    "speculate",
    "draft_model_id",
    "lora_adapters",
    "tokenizer_id",
    "tokenizer_revision",
    "quantize",
    "random_weights",
    "json_output",
]


@with_config(_SETTINGS)
def download(context: typer.Context, config: EngineConfig) -> None:
    """Download a model with its draft, adapters and tokenizer, and print their folders.

    It takes any command line of `plait serve`, which then starts with HF_HUB_OFFLINE=1.
    """
    check_leftovers(context)
    from plait.model_files import fetch_files

    files = fetch_files(config)
    for folder in files.model, files.draft, files.tokenizer, *(folder for _, folder in files.adapters):
        if folder:
            print(folder)
