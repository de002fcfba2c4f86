"""The `ncd` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from ncd.core.errors import NcdError
from ncd.core.names import printable

_SAME_NAME = "absent by classes draws fdr folds length method permutations scale seed threshold"
_SAME_NAME += " top view within"
# What the library's messages name, and what it is called here.
_OPTIONS = {
    "overwrite=True": "--overwrite",
    "resume=True": "--resume",
    "check_rows=False": "--no-check-rows",
    "`layers`": "--layer",
    "`min_count`": "--min-count",
    "ncd.list_layers": "`ncd layers`",
    "ncd.record": "`ncd record`",
    "absent=": "--absent",
    "allow=": "--allow",
    "`stand_ins`": "--stand-ins",
    "sheet=": "--sheet",
    "view=": "--view",
    "on=": "--on",
    "columns=": "--column",
    "categorical=": "--categorical",
    "multi_label=": "--multi-label",
    "missing=": "--missing",
    "ncd.record_by_grid": "--by-grid",
    **{f"`{name}`": f"--{name}" for name in _SAME_NAME.split()},
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A mistake gets one line; set NCD_TRACEBACK=1 to see its traceback."""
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
    # The message is not rewritten, as it may quote a path or a name such as "view=side".
    if options := [f"{name} is {option}" for name, option in _OPTIONS.items() if name in message]:
        message += f" On the command line, {' and '.join(options)}."
    print(f"ncd: {kind}: {printable(' '.join(message.split()))}", file=sys.stderr)
