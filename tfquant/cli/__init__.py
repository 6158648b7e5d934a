"""The `tfquant` command. `tfquant_command` has its flags, and starts it."""

import functools
import io
import sys
import warnings
from collections.abc import Sequence

from tfquant.cli.commands import dispatch
from tfquant.errors import TfquantError, TfquantWarning, summary
from tfquant.quiet import DEBUG, quiet
from tfquant_command.arguments import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand. The user sees tfquant's own messages, and no other library's."""
    arguments = make_parser().parse_args(argv)
    with quiet(), warnings.catch_warnings():
        if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of a layer's or file's name.
            sys.stdout.reconfigure(errors="backslashreplace")
        if not DEBUG:
            warnings.simplefilter("ignore")
        warnings.simplefilter("always", TfquantWarning)
        warnings.showwarning = functools.partial(_show_warning, set())
        try:
            dispatch(arguments)
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if DEBUG:
                raise
            unexpected = f"{type(error).__name__}: {summary(error)}. Set TFQUANT_DEBUG=1 for the traceback."
            print(f"tfquant: error: {error if isinstance(error, TfquantError) else unexpected}", file=sys.stderr)
            return 1
    return 0


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Each once, although the data is read more often."""
    if str(message) not in shown:
        shown.add(str(message))
        print(f"tfquant: warning: {message}", file=sys.stderr)
