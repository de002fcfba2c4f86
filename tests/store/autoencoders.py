"""Small look-alikes of sparse autoencoders, and the real ones where they are installed."""

import pytest
import torch
from torch import nn

KINDS = ["scaled", "top", "sae_lens", "sae_lens_top", "sparsify"]


class Scaled(nn.Module):
    """Like SAELens's, it keeps the rows' norms from `encode` for one `decode`."""

    def __init__(self, units, features):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(units, features), nn.Linear(features, units)
        self.dropout = nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))

    def encode(self, x):
        self.calls += 1
        self.norms = x.norm(dim=-1, keepdim=True) + 1
        return self.dropout(self.encoder(x / self.norms) - 0.2).relu()

    def decode(self, features):
        return self.decoder(features) * vars(self).pop("norms")


class Top(nn.Module):
    """Like eai-sparsify's, it gives the top features and their indices."""

    def __init__(self, units, features, k=4):
        super().__init__()
        self.encoder, self.num_latents, self.k = nn.Linear(units, features), features, k
        self.directions = nn.Parameter(torch.randn(features, units))

    def encode(self, x):
        return *(before := self.encoder(x).relu()).topk(self.k), before

    def decode(self, values, indices):
        return (values[..., None] * self.directions[indices]).sum(-2) + 1


def made(kind, units, features):
    torch.manual_seed(0)
    if kind == "sparsify":
        sparsify = pytest.importorskip("sparsify")
        return sparsify.SparseCoder(units, sparsify.SparseCoderConfig(num_latents=features, k=4))
    if kind.startswith("sae_lens"):
        lens = pytest.importorskip("sae_lens")
        if kind.endswith("top"):
            return lens.TopKSAE(lens.TopKSAEConfig(units, features, k=4))
        config = lens.StandardSAEConfig(units, features, normalize_activations="layer_norm")
        return lens.StandardSAE(config)
    return {"scaled": Scaled, "top": Top}[kind](units, features)


@torch.no_grad()
def features_of(coder, x, width):
    code = coder.eval().encode(x)
    is_top = isinstance(code, tuple)
    return torch.zeros(len(x), width).scatter(1, code[1], code[0]) if is_top else code
