"""What the command does with its own process, before and after tfquant works."""

import os
import signal
import sys
from pathlib import Path

from tfquant_command.arguments import make_parser


def launch() -> int:
    """Runs the command, and returns its exit status."""
    # Outside the work itself there is nothing to clean up, and Python would answer Ctrl-C with a traceback.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    make_parser().parse_args()  # --help and a wrong flag end here, at once.
    if not os.environ.get("TFQUANT_DEBUG"):
        _hide_native_logs()
    from tfquant.cli import main

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        return main()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _hide_native_logs() -> None:
    """TensorFlow writes to the descriptor of standard error whatever its log level. So Python gets another one."""
    descriptor = sys.stderr.fileno()
    sys.stderr = os.fdopen(os.dup(descriptor), "w", 1, sys.stderr.encoding, sys.stderr.errors)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
