"""A run: the folder that holds a trained network and all that is derived from it."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

import ncd

from .corpus import Recording, read_corpus
from .language import Language
from .network import AfterEncoder, PapersCnn, PhoneNetwork, best_device
from .settings import CNN, Settings
from .utterances import EncoderStates, Filterbank

if TYPE_CHECKING:
    from .encoder import Encoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """Reads a run's parts, and says which command makes a missing one.

    An encoder's output is kept in the folder `states`, if there is one.
    """

    folder: Path
    states: Path | None = None

    @contextmanager
    def keeping_states(self) -> Iterator[Run]:
        """This run, with a temporary folder for states if it has none. They can reveal speech."""
        with TemporaryDirectory() as scratch:
            yield replace(self, states=self.states or Path(scratch))

    def need(self, name: str, command: str) -> Path:
        """The path of a part that `command` writes."""
        if not (path := self.folder / name).exists():
            raise ncd.NcdError(f"{path} does not exist. Run `{command}` with --run {self.folder}.")
        return path

    @cached_property
    def plan(self) -> dict[str, Any]:
        """The corpus, settings, speakers' roles and reference segments of the training."""
        return json.loads(self.need("run.json", "train").read_text("utf-8"))

    @cached_property
    def language(self) -> Language:
        """The run's own copy of its language."""
        return Language.load(self.need("language", "train").absolute())

    @cached_property
    def settings(self) -> Settings:
        """How the network was trained."""
        return Settings(**self.plan["settings"])

    @cached_property
    def front_end(self) -> Filterbank | EncoderStates:
        """What turns recordings into the network's input."""
        if self.settings.encoder == CNN:
            return Filterbank()
        encoder = load_encoder(self.settings.encoder, tuple(self.settings.layers))
        if encoder.weights != self.plan["encoder"]["weights"]:
            raise ncd.NcdError(
                f"The weights of {encoder.name} have changed since {self.folder} was trained. "
                "Restore them, or train a new run."
            )
        return EncoderStates(encoder, self.states)

    def untrained_network(self) -> PhoneNetwork:
        """The network as training begins."""
        classes, width = len(self.language.classes), self.settings.width
        with torch.random.fork_rng([]):
            torch.manual_seed(self.settings.seed)
            if self.settings.encoder == CNN:
                return PapersCnn(classes, width)
            return AfterEncoder(self.plan["encoder"]["width"], classes, width)

    @cached_property
    def network(self) -> PhoneNetwork:
        """The trained network, in evaluation mode."""
        network = self.untrained_network()
        weights = torch.load(self.need("network.pt", "train"), "cpu", weights_only=True)
        network.load_state_dict(weights)
        return network.to(best_device()).eval()

    @cached_property
    def dissection(self) -> ncd.Dissection:
        """The detectors that `dissect` found."""
        return ncd.load(self.need("dissect/dissection.ncd", "dissect"))

    def forget(self, *parts: str) -> None:
        """Make some parts, such as `dissection`, read their files again."""
        for name in parts:
            vars(self).pop(name, None)

    def speakers(self, role: str) -> list[str]:
        """The speakers who train, validate or test."""
        return [name for name, given in self.plan["roles"].items() if given == role]

    def has_heard(self, recordings: Sequence[Recording]) -> bool:
        """Whether any of the recordings is of a training speaker, whatever its name."""
        return not set(self.plan["heard"]).isdisjoint(each.digest() for each in recordings)

    def held_out_as(self, recordings: Iterable[Recording]) -> str:
        """The held-out speaker whose recordings these are, whatever their name here; or ''."""
        known = self.plan.get("held_out", {})
        return next(filter(None, (known.get(each.digest()) for each in recordings)), "")

    def unheard(self, speakers: dict[str, list[Recording]]) -> dict[str, list[Recording]]:
        """Leave out the speakers with a recording that trained the network, whatever its name."""
        heard = [name for name, own in speakers.items() if self.has_heard(own)]
        if len(heard) == len(speakers):
            raise ncd.NcdError(
                "The network was trained on all of these speakers, which would flatter them. "
                "Give speakers that it has not heard."
            )
        if heard:
            log.warning(
                "Left out, as they trained the network (%d): %s", len(heard), ", ".join(heard[:10])
            )
        kept = {name: own for name, own in speakers.items() if name not in heard}
        if namesakes := sorted(kept.keys() & self.speakers("train")):
            log.warning(
                "Taken for other people than the training speakers of the same name: %s",
                ", ".join(namesakes[:10]),
            )
        return kept

    def recordings(self, *roles: str) -> list[Recording]:
        """The aligned recordings of some roles, from the corpus as it was at training."""
        return [each for each in self._corpus if self.plan["roles"][each.speaker] in roles]

    @cached_property
    def _corpus(self) -> list[Recording]:
        if not (path := Path(self.plan["corpus"])).exists():
            raise ncd.NcdError(
                f"{self.folder} was trained on {path}, which is gone. If it has moved, repeat "
                "`train` with its new path; nothing is trained again."
            )
        names, cut = set(self.plan["recordings"]), self.plan.get("cut", {})
        corpus = (each for each in read_corpus(path, self.language) if each.name in names)
        recordings = [each.head(cut.get(each.name, each.seconds)) for each in corpus]
        if fingerprint(recordings) != self.plan["fingerprint"]:
            raise ncd.NcdError(
                f"The recordings or alignments in {self.plan['corpus']} have changed since "
                f"{self.folder} was trained. Restore them, or train a new run."
            )
        return recordings


@lru_cache(1)
def load_encoder(name: str, layers: tuple[int, ...]) -> Encoder:
    """An encoder, loaded once. transformers is slow to import, and the CNN does without it."""
    from .encoder import Encoder

    return Encoder(name, layers)


def fingerprint(recordings: Sequence[Recording]) -> str:
    """A digest of the recordings' names, lengths and alignments."""
    digest = hashlib.sha256()
    for each in recordings:
        digest.update(f"{each.name} {each.seconds:.2f}".encode())
        if each.segments is not None:
            digest.update(each.segments.ends.tobytes() + each.segments.classes.tobytes())
    return digest.hexdigest()
