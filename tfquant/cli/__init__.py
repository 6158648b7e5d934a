"""The `tfquant` command. Nothing here loads TensorFlow until the flags have been read."""

import io
import sys
import warnings
from collections.abc import Sequence

from tfquant.cli.arguments import make_parser
from tfquant.errors import TfquantError, TfquantWarning, summary
from tfquant.quiet import DEBUG, quiet


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand. The user sees tfquant's own messages, and no other library's."""
    arguments = make_parser().parse_args(argv)
    from tfquant.cli.commands import dispatch

    with quiet(), warnings.catch_warnings():
        if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of a layer's or file's name.
            sys.stdout.reconfigure(errors="backslashreplace")
        if not DEBUG:
            warnings.simplefilter("ignore")
        warnings.simplefilter("always", TfquantWarning)
        warnings.showwarning = _show_warning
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


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"tfquant: warning: {message}", file=sys.stderr)
