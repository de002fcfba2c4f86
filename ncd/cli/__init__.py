"""The `ncd` command."""

import io
import os
import re
import sys
import warnings
from collections.abc import Sequence

from ncd.core.errors import NcdError
from ncd.core.names import printable

# The library's messages name its arguments; here they are options.
_OPTIONS = {
    r"\b(overwrite|resume)=True": r"--\1",
    r"check_rows=False": "--no-check-rows",
    r"\b(view|encoding|sheet)=": r"--\1 ",
    r"`(classes|view|threshold|fdr|permutations|seed|scale|by|draws)`": r"--\1",
    r"`min_count`": "--min-count",
    r"ncd\.list_layers(\(model, batch\))?": "`ncd layers`",
    r"([Cc]all) ncd\.record": r"\1 `ncd record`",
    r'ncd\.memory_budget\(("[^"]*")\) or NCD_MEMORY': r"NCD_MEMORY=\1",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A mistake gets one line; set NCD_TRACEBACK=1 for the whole story."""
    from ncd.cli.commands import app

    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # names such as ɑ̃, whatever the locale
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", str(message))
            return app(list(arguments) or ["--help"], "ncd", standalone_mode=False) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("NCD_TRACEBACK"):
            raise
        if hasattr(error, "format_message"):  # a usage error
            _say("error", f"{error.format_message()} See --help.")
            return 2
        unexpected = f"{type(error).__name__}: {error} (NCD_TRACEBACK=1 shows where)"
        _say("error", str(error) if isinstance(error, NcdError) else unexpected)
        return 1


def _say(kind: str, message: str) -> None:
    for pattern, option in _OPTIONS.items():
        message = re.sub(pattern, option, message)
    print(f"ncd: {kind}: {printable(' '.join(message.split()))}", file=sys.stderr)
