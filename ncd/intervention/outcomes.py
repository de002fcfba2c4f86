"""How well the model does on each of its outputs: accuracy, loss, probability, or a user's own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ncd.capture.batches import Batch, has_grid
from ncd.capture.inputs import changed, is_dense, tensors_in
from ncd.capture.model import Runner
from ncd.capture.outputs import Path, element, leaves
from ncd.core.errors import NcdError, unknown
from ncd.store.columns import as_array, class_codes, label_column, labelled

MEASURES = ("accuracy", "loss", "probability")
LABEL, PREDICTION = "label", "prediction"
# How libraries name the outputs of a model that has no classifier.
_HIDDEN = re.compile(r"hidden_state|pooler_output|embed|features")
Predict = Callable[[Any], Any]
Metric = str | Callable[[Any, Any], Any]


@dataclass
class Criterion:
    """The arguments of `ablate` that say what a good output is.

    Attributes:
        shift: Whether an output answers for the next position's label. None until it is known.
        is_assumed: Whether the target is the intact model's top class only for want of labels.
    """

    metric: Metric
    target: str | None
    predict: Predict | None
    classes: Sequence[str] | None
    shift: bool | None
    is_assumed: bool = False

    def __post_init__(self) -> None:
        metric, predict = self.metric, self.predict
        if not callable(metric) and metric not in MEASURES:
            raise unknown("metric", metric, MEASURES)
        if predict is not None and not callable(predict):
            raise NcdError(f"`predict` must be a function of the output, not {predict!r:.60}.")
        if predict and metric in MEASURES[1:]:
            raise NcdError(
                f"`predict` gives only classes, from which no {metric} can be computed. Leave "
                "`predict` out, or pass a function as `metric` instead."
            )

    def answers(self, batch: Batch) -> np.ndarray | None:
        """A batch's right answers, or None if the intact model gives them."""
        if self.target is None:
            self.target = LABEL if batch.labelled else PREDICTION
            self.is_assumed = not batch.labelled
        if self.target == PREDICTION:
            return None
        known = batch.groups | ({LABEL: batch.labels} if batch.labelled else {})
        if self.target not in known:
            raise unknown("target", self.target, [*known, PREDICTION])
        return known[self.target]


class OutputScorer:
    """Scores the outputs of one batch. `intact` is the whole model's.

    Attributes:
        kept: Which outputs count, as `items × *positions`.
        truth: The right class of each of those, if it is known.
        guesses: The intact model's.
        baseline: What `scores` gives for the intact model.
    """

    def __init__(self, criterion: Criterion, runner: Runner, batch: Batch, intact: Any) -> None:
        self._criterion, self._batch = criterion, batch
        answers = criterion.answers(batch)
        self._logits_at: tuple[Path, int] | None = None
        self._shape: tuple[int, ...] | None = None
        self._are_shares = False
        self.truth: np.ndarray | None = None
        self._given = intact
        if answers is not None:
            is_text = answers.dtype.kind == "U"
            self._given = answers if is_text else torch.tensor(answers, device=runner.device)
        try:
            self._prepare(runner, answers, intact)
        except NcdError:  # a user's own metric needs no classes
            if not callable(criterion.metric):
                raise
            self.truth = None
        if callable(criterion.metric):
            own = self._users_metric(intact)
            if self.truth is None or own.shape != self.kept.shape:
                marks = own if answers is None or answers.shape != own.shape else answers
                self.truth, self.kept = None, answered(marks, batch)
            usable = ~np.isnan(own)
            self.truth = None if self.truth is None else self.truth[usable[self.kept]]
            self.kept = self.kept & usable
        self.baseline = self.scores(intact)
        self.guesses = None if self.truth is None else self._guesses(intact)[self.kept]

    def scores(self, output: Any) -> np.ndarray:
        """`4 × output`: the metric, in which more is better, and then `MEASURES`."""
        scores, metric = np.full((4, self.kept.sum()), np.nan), self._criterion.metric
        if self.truth is not None and self._logits_at:
            logits = self._logits(output)[torch.from_numpy(self.kept)].float()
            logits = logits.clamp_min(1e-38).log() if self._are_shares else logits
            truth = torch.from_numpy(self.truth).to(logits.device)
            losses = torch.nn.functional.cross_entropy(logits, truth, reduction="none")
            scores[1:3] = torch.stack([logits.argmax(1) == truth, losses]).numpy(force=True)
            scores[3] = np.exp(-scores[2])
        elif self.truth is not None:
            scores[1] = self._guesses(output)[self.kept] == self.truth
        if callable(metric):
            scores[0] = self._users_metric(output)[self.kept]
        else:
            scores[0] = scores[1 + MEASURES.index(metric)] * (-1 if metric == "loss" else 1)
        return scores

    def _prepare(self, runner: Runner, answers: np.ndarray | None, intact: Any) -> None:
        criterion, batch = self._criterion, self._batch
        if answers is not None and answers.dtype.kind != "U":
            answers = label_column(answers)
        self._shape = None if answers is None else answers.shape
        if not criterion.predict:
            self._logits_at = self._find_logits(intact, answers)
            logits = self._logits(intact).float()
            self._are_shares = bool((logits >= 0).all() and (abs(logits.sum(-1) - 1) < 0.01).all())
            if criterion.is_assumed:
                self._require_classes(self._logits_at[0], logits)
        if answers is None:
            answers = self._guesses(intact)
        elif criterion.shift is None and answered(answers, batch).any():
            criterion.shift = bool(self._logits_at) and self._predicts_next(runner, answers, intact)
        self.kept = answered(answers, batch)
        if criterion.shift and self._shape:
            if answers.ndim != 2:
                raise NcdError("`shift` needs a label for each token, as items × positions.")
            answers, self.kept = np.roll(answers, -1, 1), np.roll(self.kept, -1, 1)
            self.kept[:, -1] = False
        truth = answers[self.kept]
        if truth.dtype.kind == "U" and criterion.classes is None:
            raise NcdError(
                "The labels are names. Pass `classes`: the names of the model's outputs, in order."
            )
        if truth.dtype.kind == "U":
            truth = class_codes(truth, criterion.classes or (), indexed=True)
        self.truth = truth.astype(np.int64)

    def _require_classes(self, path: Path, scores: torch.Tensor) -> None:
        """Without labels, any tensor has a top entry. That is a class only if something says so."""
        width = scores.shape[-1]
        if not (
            any("logit" in key for key in path)
            or self._are_shares
            or (scores.logsumexp(-1).abs() < 0.01).all()
            or len(self._criterion.classes or ()) == width
        ):
            raise NcdError(
                f"The batches have no labels, and nothing says what the model's {width:,} outputs "
                "are. If they are the scores of classes, pass target='prediction', which measures "
                "the damage against the intact model's top class. For an embedding or a "
                "regression, pass a `metric` of your own, such as "
                "lambda output, intact: -(output - intact).flatten(1).norm(dim=1)."
            )

    def _find_logits(self, output: Any, answers: np.ndarray | None) -> tuple[Path, int]:
        """The one tensor and axis that can hold the scores of the classes."""
        batch, classes, least = self._batch, self._criterion.classes, 2
        if answers is None or (self._criterion.target != LABEL and answers.dtype.kind != "U"):
            classes = None
        if answers is not None and answers.dtype.kind == "i":
            least = max(2, answers.max() + 1)

        def fits(shape: tuple[int, ...], width: int) -> bool:
            if answers is None:
                grid = shape[1:]
                has_shape = shape[0] == len(batch.labels) and (
                    not grid or grid == batch.grid or has_grid(batch.inputs, grid)
                )
            else:
                has_shape = answers.shape in (shape, (*shape, 1)[:2])
            return has_shape and (width == len(classes) if classes else width >= least)

        root = () if element(output, ("logits",)) is None else ("logits",)
        tensors = {(*root, *path): t for path, t in leaves(element(output, root)) if is_dense(t)}
        hidden = [key for path in tensors for key in path if _HIDDEN.search(key)]
        tensors = {path: t for path, t in tensors.items() if not set(path) & set(hidden)}
        if hidden and not tensors:
            raise NcdError(
                f"The model's output has only hidden states ({hidden[0]!r}), which score no "
                "classes. Ablate the model with its classifier, or pass a `metric` of your own, "
                "such as lambda output, intact: -(output[0] - intact[0]).flatten(1).norm(dim=1), "
                "with target='prediction'."
            )
        shapes = {path: tuple(getattr(each, "shape", ())) for path, each in tensors.items()}
        readings = [
            (path, axis)
            for path, shape in shapes.items()
            for axis in {1, len(shape) - 1}
            if 0 < axis < len(shape) and fits((*shape[:axis], *shape[axis + 1 :]), shape[axis])
        ]
        if len(readings) != 1:
            labels = "" if answers is None else f" for labels of the shape {answers.shape}"
            other = "" if answers is None else "; or target='prediction', if it has other classes"
            raise NcdError(
                f"The model's output has the shapes {list(shapes.values())[:6]}, and it is not "
                f"clear how that scores the classes{labels}. Pass predict=lambda output: class "
                f"indices; or a `metric` of your own{other}."
            )
        return readings[0]

    def _logits(self, output: Any) -> torch.Tensor:
        assert self._logits_at
        logits: torch.Tensor = element(output, self._logits_at[0]).movedim(self._logits_at[1], -1)
        return logits if self._shape is None else logits.reshape(*self._shape, -1)

    def _guesses(self, output: Any) -> np.ndarray:
        if not self._criterion.predict:
            return self._logits(output).argmax(-1).numpy(force=True)
        guesses = label_column(self._criterion.predict(output))
        if guesses.dtype.kind == "U":
            raise NcdError("`predict` must give class indices, not names.")
        shape = self._shape or (len(self._batch.labels), *guesses.shape[1:])
        if shape not in (guesses.shape, (*guesses.shape, 1)):
            raise NcdError(f"`predict` gave the shape {guesses.shape}, for labels of {shape}.")
        return guesses.reshape(shape)

    def _users_metric(self, output: Any) -> np.ndarray:
        assert callable(self._criterion.metric)
        values = as_array(self._criterion.metric(output, self._given))
        items = len(self._batch.labels)
        if values.shape[:1] != (items,):
            raise NcdError(
                f"`metric` gave the shape {values.shape} for {items} items. It must give a value "
                "for each item or position, without averaging, so that each counts for its side."
            )
        values = values.astype(float)
        if self._criterion.shift and self._shape and values.shape[1:] == (self._shape[1] - 1,):
            return np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)
        return values

    def _predicts_next(self, runner: Runner, answers: np.ndarray, intact: Any) -> bool:
        """Whether the labels repeat the input tokens, and no output sees the tokens after it."""
        inputs, kept = self._batch.with_tensors().inputs, answered(answers, self._batch)
        if answers.ndim != 2 or answers.dtype.kind != "i" or answers.shape[1] < 2:
            return False
        for path, tokens in tensors_in(inputs).items():
            if not is_dense(tokens) or tokens.shape != answers.shape or tokens.is_floating_point():
                continue
            if (as_array(tokens)[kept] == answers[kept]).all():
                last = (kept * np.arange(kept.shape[1])).argmax(axis=1)
                real = answered(np.zeros_like(answers), self._batch)
                earlier = torch.from_numpy(real & (np.arange(kept.shape[1]) < last[:, None]))
                low, high, other = int(answers[kept].min()), int(answers.max()), tokens.clone()
                ends = (torch.arange(len(last)), torch.from_numpy(last))
                other[ends] = torch.where(tokens[ends] == high, low, high).to(other)
                again = runner.call(runner.prepared(changed(inputs, {path: other}), copy=True))
                first, second = (self._logits(each).float() for each in (intact, again))
                moved = (first - second).abs().amax(-1).cpu()
                # Rounding may differ a little, as when tokens are routed to experts together.
                return bool((moved[earlier] <= 1e-4 * moved[ends].max()).all())
        return False


def answered(labels: np.ndarray, batch: Batch) -> np.ndarray:
    """Which of some labels count: those that are not marked to be dropped, and not padding."""
    keep = labelled(labels) if labels.dtype.kind in "iU" else np.ones(labels.shape, bool)
    if batch.mask is not None and batch.mask.shape == keep.shape:
        return keep & batch.mask.cpu().numpy()
    return keep
