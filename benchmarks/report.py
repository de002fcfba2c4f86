"""Prints the report's size and times on simulated activations: python -m benchmarks.report"""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

import ncd

# Layers, units per layer, classes, samples. Every neuron is a detector, the worst case for size.
CASES = [(3, 1024, 31, 6000), (10, 10_000, 31, 620), (3, 1024, 1000, 6000)]


def noise(item: int, position: int) -> np.ndarray:
    """A 96 × 96 colour image that hardly compresses."""
    return np.random.default_rng(item).integers(256, size=(96, 96, 3), dtype=np.uint8)


def seconds(work: Callable[..., Any], *args: Any, **options: Any) -> float:
    """How long one call takes."""
    start = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - start


def main() -> None:
    """Write each case's report, and open and sort it in headless Chromium."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        path = Path(folder, "report.html")
        for layers, units, classes, samples in CASES:
            sizes: dict[str, Any] = {
                "layers": layers,
                "units": units,
                "classes": classes,
                "samples": samples,
            }
            made = ncd.testing.simulate(**sizes, concepts=11, planted=units)
            found = ncd.dissect(made.acts, made.concepts)
            for options in ({}, {"acts": made.acts, "show": noise}):
                writing = seconds(found.report, path, overwrite=True, **options)
                page = browser.new_page(offline=True)
                opening = seconds(page.goto, path.as_uri())
                sorting = seconds(page.dispatch_event, "#list th button >> text=Unit", "click")
                page.close()
                print(
                    f"{layers * units:,} neurons, {classes:,} classes, pictures: {bool(options)}: "
                    f"{path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s, "
                    f"opened in {opening:.1f} s, sorted in {sorting:.2f} s"
                )


if __name__ == "__main__":
    main()
