"""The entry point of the `plait` command, and of `python -m plait`."""

import logging
import signal
import sys

from plait.errors import Fatal


def main() -> None:
    # Until there are shards to stop, Ctrl-C ends the process at once. Python would first finish running downloads.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from plait.cli import app

    try:
        app(prog_name="plait")
    except Fatal as error:
        logging.getLogger("plait").error(f"error: {' '.join(str(error).split())}")
        sys.exit(1)


if __name__ == "__main__":
    main()
