"""What recording adds to a forward pass, and how fast it moves bytes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import ncd
from benchmarks.timing import Row, Setup, race
from ncd.core.threads import cores

_LAYERS = ["8", "11", "14"]
_BATCH = 256


def run(setup: Setup) -> Iterator[Row]:
    """Record the three dense layers of the papers' CNN."""
    torch.set_num_threads(cores())
    torch.manual_seed(0)
    model = _papers_cnn().to(setup.device).eval().requires_grad_(False)
    frames = torch.randn(setup.samples(12_800), 1, 11, 120)
    batches = [(x, torch.zeros(len(x), dtype=torch.int64)) for x in frames.split(_BATCH)]
    store = setup.folder / "recording"
    expected = model[: int(_LAYERS[-1]) + 1](frames[-100:].to(setup.device)).cpu()

    def bare() -> Any:
        return [model(x.to(setup.device)) for x, _ in batches][-1].cpu()

    def into_ram() -> Any:
        kept: dict[str, list[torch.Tensor]] = {name: [] for name in _LAYERS}
        _hooked(model, bare, lambda name, rows: kept[name].append(rows.to("cpu", copy=True)))
        return [torch.cat(rows) for rows in kept.values()][-1]

    def into_npy() -> Any:
        store.mkdir()
        shape, filled = (len(frames), 1024), dict.fromkeys(_LAYERS, 0)
        arrays = {
            n: np.lib.format.open_memmap(store / f"{n}.npy", "w+", "f4", shape) for n in _LAYERS
        }

        def write(name: str, rows: torch.Tensor) -> None:
            arrays[name][filled[name] :][: len(rows)] = rows.cpu().numpy()
            filled[name] += len(rows)

        _hooked(model, bare, write)
        return arrays[_LAYERS[-1]]

    rivals: dict[str, Callable[[], Any]] = {
        "bare forward pass": bare,
        "ncd, to disk": lambda: ncd.record(model, batches, _LAYERS, store=store)[_LAYERS[-1]],
        "hooks, into RAM": into_ram,
        "hooks, into a mapped .npy": into_npy,
    }
    if find_spec("nnsight"):
        rivals["nnsight, into RAM"] = partial(_nnsight, _copy(model), frames, setup.device)
    if find_spec("torchlens"):
        rivals["torchlens, to disk"] = partial(
            _torchlens, _copy(model), frames, store, setup.device
        )

    def same_rows(name: str, rows: Any) -> None:
        if name != "bare forward pass":
            rows = rows() if callable(rows) else rows
            np.testing.assert_allclose(np.asarray(rows[-100:]), expected, atol=1e-3)

    tidy = partial(shutil.rmtree, store, ignore_errors=True)
    # The small difference between the first two needs more rounds than the peers' large ones.
    pair = dict(list(rivals.items())[:2])
    yield from race("Recording the papers' CNN", pair, 2 * setup.rounds, check=same_rows, tidy=tidy)
    yield from race("Recording, with peers", rivals, setup.rounds, check=same_rows, tidy=tidy)


def checks(setup: Setup) -> Iterator[Row]:
    """What the checks of the rows cost, and what stopping early saves, on padded sequences."""
    torch.set_num_threads(cores())
    torch.manual_seed(0)
    width, size = (128, 16) if setup.device == "cpu" else (768, 128)
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(block, 12, enable_nested_tensor=False).to(setup.device).eval()
    batches = []
    for lengths in torch.randint(8, 64, (setup.samples(1600) // 16, size, 1)):
        padding = torch.arange(int(lengths.max())) >= lengths
        inputs = {"src": torch.randn(*padding.shape, width), "src_key_padding_mask": padding}
        batches.append((inputs, torch.zeros(size, dtype=torch.int64)))

    def bare() -> Any:
        # A hook keeps torch off its fused path, as any reader of activations does.
        with torch.no_grad(), ExitStack() as stack:
            for layer in model.layers:
                stack.enter_context(layer.register_forward_hook(lambda *_: None))
            for inputs, _ in batches:
                output = model(**{key: each.to(setup.device) for key, each in inputs.items()})
        return output.cpu()

    record = partial(ncd.record, model, batches)
    rivals: dict[str, Callable[[], Any]] = {
        "bare forward pass": bare,
        "ncd, layer 12": partial(record, "layers.11"),
        "ncd, layer 12, unchecked": partial(record, "layers.11", check_rows=False),
        "ncd, layer 3": partial(record, "layers.2"),
    }
    if find_spec("nnsight"):
        rivals["nnsight, layer 3"] = partial(_stopped, deepcopy(model), batches, setup.device)
    last = batches[-1][0]
    with torch.no_grad():
        hidden = last["src"][-1:, ~last["src_key_padding_mask"][-1]].to(setup.device)
        alone = [(hidden := layer(hidden)).mean((0, 1)).cpu() for layer in model.layers]

    def same_rows(name: str, acts: Any) -> None:
        if name.startswith("nnsight"):
            np.testing.assert_allclose(acts[-1], alone[2], atol=1e-3)
        for layer in acts.layers if name.startswith("ncd") else []:
            expected = alone[int(layer.removeprefix("layers."))]
            np.testing.assert_allclose(acts[layer].values[-1], expected, atol=1e-3)

    yield from race("Recording 12 layers of attention", rivals, setup.rounds, check=same_rows)


def throughput(setup: Setup) -> Iterator[Row]:
    """With a model that does nothing, against `np.save` of the same bytes."""
    torch.set_num_threads(1)
    for width in (256, 1024, 4096):
        values = torch.rand(setup.samples(2**28 // width), width)
        for size in (32, 256, 4096):
            yield from _throughput(setup, values, size)


def _throughput(setup: Setup, values: torch.Tensor, size: int) -> list[Row]:
    folder, model = setup.folder / "throughput", nn.Sequential(nn.Identity())
    batches = [
        (x, torch.zeros(len(x), dtype=torch.int64)) for x in values.to(setup.device).split(size)
    ]

    def save() -> Any:
        folder.mkdir()
        np.save(folder / "x.npy", values.numpy())
        return np.load(folder / "x.npy", mmap_mode="r")

    return race(
        f"Throughput, {values.shape[1]} units, batches of {size}",
        {"ncd": lambda: ncd.record(model, batches, "0", store=folder)["0"], "np.save": save},
        setup.rounds,
        check=lambda _name, rows: np.testing.assert_array_equal(rows[::997], values[::997]),
        tidy=partial(shutil.rmtree, folder),
        rates=lambda seconds: {
            "samples/s": len(values) / seconds,
            "MB/s": values.nbytes / 1e6 / seconds,
        },
    )


def _papers_cnn() -> nn.Sequential:
    layers = [nn.Conv2d(1, 32, (3, 5)), nn.ReLU(), nn.MaxPool2d((1, 3))]
    layers += [nn.Conv2d(32, 64, (3, 5)), nn.ReLU(), nn.MaxPool2d((1, 2)), nn.Flatten()]
    for before in (7616, 1024, 1024):
        layers += [nn.Linear(before, 1024), nn.ReLU(), nn.Dropout(0.4)]
    return nn.Sequential(*layers, nn.Linear(1024, 32))


def _copy(model: nn.Module) -> nn.Module:
    """Peers leave hooks and wrappers on a model, which would slow the others."""
    twin = _papers_cnn().to(next(model.parameters()).device).eval().requires_grad_(False)
    twin.load_state_dict(model.state_dict())
    return twin


def _hooked(model: nn.Module, run_all: Callable[[], Any], take: Callable[[str, Any], Any]) -> None:
    def hook(name: str, _module: nn.Module, _args: Any, output: torch.Tensor) -> None:
        take(name, output)

    with ExitStack() as stack:
        for name in _LAYERS:
            stack.enter_context(
                model.get_submodule(name).register_forward_hook(partial(hook, name))
            )
        run_all()


def _nnsight(model: nn.Module, frames: torch.Tensor, device: str) -> torch.Tensor:
    from nnsight import NNsight

    wrapped, kept = NNsight(model), []
    for x in frames.split(_BATCH):
        with wrapped.trace(x.to(device)):
            first = wrapped[8].output.save()
            second = wrapped[11].output.save()
            third = wrapped[14].output.save()
        kept.append((first.cpu(), second.cpu(), third.cpu()))
    return [torch.cat(rows) for rows in zip(*kept, strict=True)][-1]


@torch.no_grad()
def _stopped(model: nn.Module, batches: list[Any], device: str) -> torch.Tensor:
    """The mean over real positions of the third layer, after which nnsight stops the pass."""
    from nnsight import NNsight

    wrapped, kept = NNsight(model), []
    for inputs, _ in batches:
        source, padding = (each.to(device) for each in inputs.values())
        with wrapped.trace(source, src_key_padding_mask=padding) as tracer:
            hidden = wrapped.layers[2].output.save()
            tracer.stop()
        real = ~padding[..., None]
        kept.append(((hidden * real).sum(1) / real.sum(1)).cpu())
    return torch.cat(kept)


def _torchlens(model: nn.Module, frames: torch.Tensor, store: Path, device: str) -> Any:
    import torchlens
    from safetensors.torch import load_file

    names = {f"layer{name}": f"relu_{index}" for index, name in enumerate(_LAYERS, 3)}
    shards = torchlens.extract_dataset(model, frames, names, _BATCH, device, store, progress=False)
    return lambda: torch.cat([load_file(shard)[f"layer{_LAYERS[-1]}"] for shard in shards[-2:]])
