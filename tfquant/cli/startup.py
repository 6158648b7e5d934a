"""What the `tfquant` command does before TensorFlow loads. A program that imports tfquant is not affected.

The package loads TensorFlow as it is imported, so this is the first thing that it imports.
"""

import atexit
import contextlib
import sys
from pathlib import Path

from tfquant.cli.arguments import make_parser
from tfquant.quiet import quiet


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run.
        return sys.orig_argv[-len(sys.argv)] in ("tfquant", "-mtfquant")
    return bool(sys.argv) and Path(sys.argv[0]).name in ("tfquant", "tfquant.exe")


if _is_command():
    make_parser().parse_args()  # --help and a wrong flag end here, at once.
    _whole_run = contextlib.ExitStack()
    _whole_run.enter_context(quiet())
    atexit.register(_whole_run.close)
