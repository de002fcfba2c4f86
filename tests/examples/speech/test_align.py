import shutil

import numpy as np
import pytest
import soundfile
from praatio import textgrid

from examples.speech_phones import espeak
from examples.speech_phones.align import Aligner
from examples.speech_phones.corpus import read_corpus


def labels(path, tier):
    return [entry.label for entry in textgrid.openTextgrid(str(path), False).getTier(tier).entries]


def test_liaison_needs_a_following_vowel(french):
    words = Aligner(french).words("Les amis, les chats. Les, ours ! L’eau, huit")
    assert [word.text for word in words[-3:]] == ["l'", "eau", "huit"]
    assert [bool(word.linked) for word in words if word.text == "les"] == [True, False, False]
    assert ("uy", "ii", "tt") in words[-1].plain


def test_alignment_finds_the_synthesisers_phones(tiny, tmp_path, french, command):
    source = shutil.copytree(
        tiny / "synthetic" / "plain" / "synthetic_plain_00", tmp_path / "in" / "a"
    )
    truth = read_corpus(source.parent, french)
    before = (source / "000.TextGrid").read_bytes()
    assert command("align", source.parent) == ""
    assert command("align", source.parent, "--out", tmp_path / "out") == ""
    assert "never replaced" in command("align", source.parent, "--overwrite")
    assert (source / "000.TextGrid").read_bytes() == before
    agree = []
    for real, found in zip(truth, read_corpus(tmp_path / "out/manifest.csv", french), strict=True):
        times = np.arange(0, real.seconds, 0.01)
        expected = real.segments.at(times)
        agree += list((found.segments.at(times) == expected)[expected > 0])
    # espeak-ng counts a stop's closure with the phone before it, and has its own vowels.
    assert np.mean(agree) > 0.55


@pytest.mark.parametrize(
    ("language", "voice", "text", "phones"),
    [
        ("french", "fr", "Tu vois 12 flumiches", "t y v w a d u z f l y m i ʃ"),
        ("english", "en-us", "See 3 big blimfs", "S IY TH R IY B IH G B L IH M F S"),
    ],
)
def test_numbers_and_unknown_words(tmp_path, command, language, voice, text, phones):
    (folder := tmp_path / "ann").mkdir()
    for name in ("said", "untranscribed"):
        soundfile.write(folder / f"{name}.wav", espeak.speak(text, voice, 150)[0], 16_000)
    (folder / "said.txt").write_text(text, "utf-16")
    assert "untranscribed.wav: no transcript" in command("align", tmp_path, "--language", language)
    assert labels(folder / "said.TextGrid", "words") == text.lower().split()
    assert labels(folder / "said.TextGrid", "phones") == phones.split()
