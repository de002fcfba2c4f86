"""The t-SNE map of a layer's neurons."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from ncd.analysis.dissection import Dissection, require_dissection
from ncd.core.checks import whole_number
from ncd.plot import canvas
from ncd.plot.names import fitted
from ncd.plot.selection import Names, detectors_in, is_annotated, is_signed, layer_name, pick
from ncd.printing.words import signed

_MOST_CONCEPTS = 14
_COMPONENTS = 50


def tsne(
    found: Dissection,
    layer: str,
    *,
    family: Names = None,
    seed: int = 0,
    most: int = 3000,
    ax: Axes | None = None,
) -> Axes:
    """The t-SNE map of a layer's representation vectors (the 2022 paper's Fig. 2).

    Live neurons are coloured by their strongest detected concept. Each class's histogram is
    divided by its count, so that classes weigh the same, and PCA keeps 50 dimensions for t-SNE.
    For annotations, a neuron's vector is its scores, so the map groups like detectors by design.

    Args:
        found: The dissection. For traits of classes, it needs histograms.
        layer: The layer.
        family: The family or families to colour by. It does not move the points.
        seed: Seeds the map.
        most: A layer with more live neurons is sampled at random.
        ax: Where to draw.

    Example:
        >>> made = ncd.testing.simulate(samples=240, units=16)
        >>> found = ncd.dissect(made.acts, made.concepts, permutations=99)
        >>> ncd.plot.tsne(found, "layer0").get_title()
        'Neurons of layer layer0'
    """
    require_dissection(found)
    (layer,) = pick("layer", [layer], found.layers)
    table = detectors_in(found, layer, family)
    seed, most = whole_number("seed", seed, 0), whole_number("most", most, 4)
    profile, run = found.profile, found.layers[layer]
    live = run.start + np.flatnonzero(~profile["dead"].values[run])
    neurons = np.sort(np.random.default_rng(seed).permutation(live)[:most])
    vectors = _vectors(found, neurons).astype(np.float32)
    ax = canvas.axes(ax, 7.5, 5)
    if len(neurons) < 4 or not np.ptp(vectors, axis=0).any():
        return canvas.nothing(ax, "Too few distinct live neurons for a map")
    if vectors.shape[1] < 2:
        return canvas.nothing(ax, "A map of scores needs at least two concepts")
    points = _map(vectors, seed)

    strongest = table.sort_values("score", key=abs).drop_duplicates("neuron", keep="last")
    own = strongest.set_index("neuron").reindex(neurons)
    named = sorted(own["concept"].value_counts().index[:_MOST_CONCEPTS])
    size = float(np.clip(6000 / len(neurons), 9, 34))
    entries: list[tuple[str, Artist]] = []
    # A concept keeps its colour from layer to layer, as long as all can be named.
    every = sorted(
        set(found.detectors.loc[found.detectors["family"].isin(table["family"]), "concept"])
    )
    styled = every if len(every) <= _MOST_CONCEPTS else named
    for concept, label in zip(named, fitted(named), strict=True):
        colour, marker = canvas.style(styled.index(concept))
        for sign, face in ((1, colour), (-1, "none")):
            x, y = points[(own["concept"] == concept) & (own["sign"] == sign)].T
            dots = ax.scatter(x, y, size, marker=marker, gid=signed(concept, sign))
            dots.set(facecolor=face, edgecolor=colour, linewidth=0.9, zorder=2)
        entries.append((label, canvas.key(colour, marker)))
    for name, colour, rest in (
        ("other concepts", canvas.GREY, own["concept"].notna() & ~own["concept"].isin(named)),
        ("no concept", canvas.NOTHING, own["concept"].isna()),
    ):
        if rest.any():
            x, y = points[rest].T
            ax.scatter(x, y, size * 0.7, colour, linewidths=0, zorder=1, gid=name)
            entries.append((name, canvas.key(colour, "o")))
    if named and is_signed(found):
        entries.append(("filled: presence", canvas.key(canvas.GREY, "o")))
        entries.append(("hollow: absence", canvas.key(canvas.GREY, "o", markerfacecolor="none")))
    canvas.legend(ax, entries)
    ax.set(xticks=[], yticks=[])
    title = f"Neurons of layer {layer_name(found, layer)}" + canvas.part(
        len(neurons), len(live), "live"
    )
    title += ", by their scores" * is_annotated(found)
    return canvas.describe(ax, title, "t-SNE 1", "t-SNE 2")


def _vectors(found: Dissection, neurons: np.ndarray) -> np.ndarray:
    if is_annotated(found):
        scores = found.scores.values[neurons]
        return np.nan_to_num(scores[:, ~np.isnan(scores).all(axis=0)])
    vectors = found.representation_vectors().values[neurons]
    counts = found.profile["counts"].values.repeat(found.profile.sizes["bin"])
    usable = counts >= found.settings["min_count"]
    return vectors[:, usable] / counts[usable]


def _map(vectors: np.ndarray, seed: int) -> np.ndarray:
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    reduced = PCA(min(_COMPONENTS, *vectors.shape), random_state=seed).fit_transform(vectors)
    perplexity = min(30, (len(vectors) - 1) / 3)
    return TSNE(perplexity=perplexity, random_state=seed).fit_transform(reduced)
