"""The training loop of the phone network."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
import torch

from .network import PhoneNetwork, best_device, has_fast_bfloat16
from .samplers import StateSampler, WindowSampler
from .settings import Settings

STEPS_PER_ROUND = 250

Sampler = StateSampler | WindowSampler

log = logging.getLogger(__name__)


def fit(
    network: PhoneNetwork, sampler: Sampler, settings: Settings, checkpoint: Path
) -> PhoneNetwork:
    """Train, or go on from the checkpoint. Each round seeds itself, so both end alike."""
    device = best_device()
    network.to(device)
    kernels = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    biases = [parameter for parameter in network.parameters() if parameter.ndim == 1]
    # The penalty l2 × Σw² has the gradient 2 × l2 × w. AdamW's decoupled decay is not the same.
    groups: list[dict] = [{"params": kernels, "weight_decay": 2 * settings.l2}, {"params": biases}]
    optimiser = torch.optim.Adam(groups, fused=True)
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        done = state["step"]
        log.info("Resuming at step %d", done)
    # Weights that the penalty drives towards zero would become denormal, and slow.
    torch.set_flush_denormal(True)
    try:
        for first in range(done, settings.steps, STEPS_PER_ROUND):
            steps = range(first, min(first + STEPS_PER_ROUND, settings.steps))
            loss = _round(network, optimiser, sampler, steps, settings)
            state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
            torch.save(state | {"step": steps.stop}, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
            log.info("Step %d of %d: loss %.3f", steps.stop, settings.steps, loss)
    finally:
        torch.set_flush_denormal(False)
    for kernel in kernels:
        kernel.data[kernel.abs() < 1e-10] = 0
    return network.eval()


def _round(
    network: PhoneNetwork,
    optimiser: torch.optim.Optimizer,
    sampler: Sampler,
    steps: range,
    settings: Settings,
) -> float:
    device = network.device
    rng = np.random.default_rng([settings.seed, steps.start])
    torch.manual_seed(int(rng.integers(2**31)))
    losses = []
    for step, batch in zip(steps, sampler.batches(len(steps), settings.batch, rng), strict=True):
        inputs, targets = (torch.from_numpy(each).to(device) for each in batch)
        rate = np.interp((step + 0.5) / settings.steps, [0, 0.05, 1], [0, 1, 0])
        for group in optimiser.param_groups:
            group["lr"] = settings.learning_rate * float(rate)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            logits = network(inputs.float())
        loss = torch.nn.functional.cross_entropy(logits.float(), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()
