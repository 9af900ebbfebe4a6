"""The main program of a shard: `python -m plait.shard_process FOLDER RANK SETTINGS`. The launcher starts it."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plait.logs import start_log
from plait.processes import RunFolder
from plait.progress import load_progress
from plait_kernels.interface import KernelsUnavailable
from plait_models.errors import LoadError
from plait_server import startup
from plait_server.service import ShardService, start_server
from plait_server.settings import ShardSettings


def main(folder: RunFolder, rank: int, settings: ShardSettings) -> None:
    start_log(as_json=settings.json_output, quiet=rank > 0)
    threading.Thread(target=_end_with_launcher, args=[folder], daemon=True).start()
    model_thread = ThreadPoolExecutor(1, "model")
    try:
        with load_progress(visible=rank == 0) as progress:
            models, info = model_thread.submit(startup.load, settings, rank, progress).result()
    except Exception as error:
        expected = isinstance(error, LoadError | KernelsUnavailable)
        folder.last_words(rank).write_text(str(error) if expected else f"cannot load {settings.model}: {error!r}")
        os._exit(1)
    model_thread.submit(startup.join_ranks, models, folder.rendezvous).result()
    server = start_server(ShardService(models, info, model_thread), folder.address(rank))
    server.wait_for_termination()


def _end_with_launcher(folder: RunFolder) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder.path, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), ShardSettings.model_validate_json(sys.argv[3]))
