"""Print how many layers are right, refused and wrong: `python -m benchmarks.architectures`."""

import argparse
import sys
import warnings
from collections import Counter, defaultdict

import transformers

import ncd
from benchmarks.architectures.judge import OUTCOMES, ROUNDING, judge
from benchmarks.architectures.models import ARCHITECTURES


def _line(name: str, cells: list[object]) -> None:
    print(f"{name:<22}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def main() -> int:
    """Fail if any layer is wrong, or raises an error that is not a refusal."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures")
    parser.add_argument(
        "--only", nargs="+", choices=ARCHITECTURES, metavar="NAME", help="any of: %(choices)s"
    )
    parser.add_argument("--verbose", action="store_true", help="list each layer that is not right")
    parser.add_argument("--device", default="cpu", help="where the models run, such as cuda")
    parser.add_argument("--dtype", default="float32", choices=ROUNDING, help="their precision")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", ncd.NcdWarning)  # a warning excuses no row

    modalities: dict[str, Counter[str]] = defaultdict(Counter)
    _line("", [*OUTCOMES])
    for name in options.only or ARCHITECTURES:
        if name == "mixtral" and options.dtype != "float32":
            continue  # its rows are then no multiple of 16 bytes, and "mixtral-loop" has its layers
        verdicts = judge(ARCHITECTURES[name], None, options.device, options.dtype)
        counts = Counter(verdict.outcome for verdict in verdicts)
        modalities[ARCHITECTURES[name].modality].update(counts)
        _line(name, [counts[outcome] for outcome in OUTCOMES])
        for layer, outcome, reason in verdicts:
            if options.verbose and outcome != "right":
                print(f"    {outcome} {layer}: {reason}")

    print()
    total = sum(modalities.values(), Counter[str]())
    for name, counts in (modalities | {"all": total}).items():
        _line(name, [counts[outcome] for outcome in OUTCOMES])
    _line("share", [f"{total[outcome] / total.total():.1%}" for outcome in OUTCOMES])
    return int(total["wrong"] + total["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
