"""Layer names: listing a model's layers, and finding the ones that a user means.

A name is `module`, with `#call` for a module that runs several times in a pass, and with
`:input` or `:output`, then `.index` or `.key` steps, for a chosen tensor.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd
from torch import nn

from ncd.capture.batches import inputs_of
from ncd.capture.calling import Forward
from ncd.capture.dry_run import DryRun, Seen, dry_run
from ncd.capture.inputs import as_tensors
from ncd.capture.model import Runner
from ncd.capture.outputs import Path
from ncd.capture.state import is_script
from ncd.core.checks import as_list
from ncd.core.display import Display
from ncd.core.errors import NcdError, NcdWarning, listing, unknown
from ncd.printing.containers import Frame, summarised
from ncd.printing.summaries import columns_table

_NAME = re.compile(r"(.*?)(?:#(\d+|\*))?(:(input|output)((?:\.[^.]+)*))?", re.DOTALL)
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def list_layers(model: nn.Module, batch: Any, *, forward: Forward | None = None) -> pd.DataFrame:
    """List the layers that run on one batch (or on bare inputs), in execution order.

    Returns:
        A DataFrame that prints whole, with a row per layer: the `name` to record it by, the
        module's `type`, its output's `shape`, the module's `calls` per pass, and whether the output
        is `signed` on this batch.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential()
        >>> model.fc, model.relu = torch.nn.Linear(4, 64), torch.nn.ReLU()
        >>> ncd.list_layers(model, torch.randn(8, 4))
        name  type    shape    calls  signed
        fc    Linear  (8, 64)  1      True
        relu  ReLU    (8, 64)  1      False
    """
    runner = Runner(model, forward)
    _refuse_script(runner.model, "The model")
    names = _first_names(runner.modules)
    with runner.observing():
        calls = dry_run(runner, as_tensors(inputs_of(batch)), names, listing_all=True).calls
    rows = {}
    for module, name in names.items():
        made = calls.get((module, "output"), [])
        for index, call in enumerate(made):
            if first := next(iter(call.tensors.values()), None):
                full = f"{name}#{index}" if len(made) > 1 else name or ":output"
                kind = type(module).__name__
                rows[call.step] = (full, kind, first.shape, len(made), first.signed)
    if len(rows) > 1:
        rows = {step: row for step, row in rows.items() if row[0] != ":output"}
    columns = ["name", "type", "shape", "calls", "signed"]
    return summarised(Frame([rows[step] for step in sorted(rows)], columns=columns), _whole)


def _whole(table: pd.DataFrame) -> Display:
    """Every row, and every name in full, since those are what `record` takes."""
    return Display((), [columns_table({str(name): table[name] for name in table}, {})])


@dataclass(frozen=True)
class Site:
    """Where in a forward pass a layer's tensor is."""

    name: str
    module: nn.Module
    side: str
    call: int
    calls: int
    path: Path
    seen: Seen
    # How many tensors the module handles on that side.
    tensors: int


class LayerRequest:
    """One name or glob, with the modules that it matches."""

    def __init__(self, text: str, modules: dict[str, nn.Module]) -> None:
        if not isinstance(text, str):
            raise NcdError(f"Layers are named by text, not by {text!r}. See ncd.list_layers.")
        parts = _NAME.fullmatch(text)
        assert parts  # every part of the pattern is optional
        name, call, self.suffix, side, steps = (
            (text, *[""] * 4) if text in modules else parts.groups("")
        )
        self.text, self.side, self.path = text, side or "output", tuple(steps.split(".")[1:])
        self.call = int(call) if call.isdigit() else None
        if not name and not side:
            self.suffix = ":output"
        for spelling in (name, _WRAPPERS.sub("", name)):
            matches = (
                {
                    each: module
                    for each, module in modules.items()
                    if each and fnmatchcase(each, spelling) and not isinstance(module, _CONTAINERS)
                }
                if spelling not in modules
                else {spelling: modules[spelling]}
            )
            if matches:
                break
        else:
            error = unknown("layer", text, filter(None, modules))
            raise NcdError(f"{error} ncd.list_layers(model, batch) lists them all.")
        self.names = _first_names(matches)
        for module, each in self.names.items():
            _refuse_script(module, f"Layer {each!r}")

    def sites(self, dry: DryRun) -> tuple[list[Site], list[str]]:
        """The layers that this stands for, in execution order, and the modules that never ran."""
        found: dict[int, Site] = {}
        idle = []
        for module, name in self.names.items():
            made = dry.calls.get((module, self.side), [])
            chosen = [(i, call) for i, call in enumerate(made) if self.call in (None, i)]
            if not chosen:
                idle.append(name)
            for index, call in chosen:
                numbered = len(made) > 1 or self.call is not None
                full = name + (f"#{index}" if numbered else "") + self.suffix
                paths = [path for path in call.tensors if path[: len(self.path)] == self.path]
                if paths:
                    seen = call.tensors[paths[0]]
                    found[call.step] = Site(
                        full, module, self.side, index, len(made), paths[0], seen, len(call.tensors)
                    )
                else:
                    choices = [".".join((f"{name}:{self.side}", *path)) for path in call.tensors]
                    raise NcdError(
                        f"Layer {full!r} has no such tensor. It has: {listing(choices)}."
                    )
        if idle and self.call and not found:
            raise NcdError(
                f"The module of layer {self.text!r} is not called that often in one forward pass. "
                "The number after # counts its calls from 0, as ncd.list_layers shows."
            )
        if not found:
            raise NcdError(_never_ran(idle))
        return [found[step] for step in sorted(found)], idle


def find_sites(
    runner: Runner, layers: str | Sequence[str], inputs: Any
) -> tuple[list[Site], DryRun]:
    """Resolve names and globs on one batch, in the order given."""
    texts = as_list(layers)
    if not texts:
        raise NcdError("Name at least one layer. ncd.list_layers(model, batch) lists them.")
    requests = [LayerRequest(text, runner.modules) for text in texts]
    dry = dry_run(runner, inputs, [module for request in requests for module in request.names])
    sites: dict[tuple[Any, ...], Site] = {}
    left_out: dict[str, None] = {}
    for found, idle in (request.sites(dry) for request in requests):
        left_out |= dict.fromkeys(idle)
        for site in found:
            sites.setdefault((site.module, site.side, site.call, site.path), site)
    if left_out:
        message = f"Some layers that match `layers` are left out. {_never_ran(left_out)}"
        warnings.warn(message, NcdWarning, stacklevel=2)
    return list(sites.values()), dry


def _never_ran(names: Iterable[str]) -> str:
    return (
        f"These layers never ran on the first batch: {listing(names)}. The model skips them, only "
        "holds modules in them, or uses their weights directly. Record the module around them, or "
        "the next module's input, as 'name:input'."
    )


def _first_names(modules: dict[str, nn.Module]) -> dict[nn.Module, str]:
    """Each module once, under the first of its names."""
    return {module: name for name, module in reversed(modules.items())}


def _refuse_script(module: nn.Module, subject: str) -> None:
    if is_script(module):
        raise NcdError(
            f"{subject} is TorchScript, in which hooks never fire. Use the original nn.Module."
        )
