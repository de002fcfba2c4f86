import numpy as np
import pytest
from praatio import textgrid

import ncd
from examples.speech_phones.alignments import read_alignment, write_textgrid
from examples.speech_phones.corpus import read_corpus
from examples.speech_phones.language import UNLABELLED, Language


def timed(labels):
    return [(index / 10, (index + 1) / 10, label) for index, label in enumerate(labels.split())]


def names(segments, language):
    return " ".join(language.classes[c] if c >= 0 else "?" for c in segments.classes)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 44_100, 2), ("a.FLAC", 8_000, 1), ("a.ogg", 48_000, 2), ("a.mp3", 22_050, 1)],
)
def test_any_format_becomes_the_same_tone(tmp_path, tone, name, rate, channels):
    tone(tmp_path / "ann" / name, 1.0, rate, channels)
    (recording,) = read_corpus(tmp_path, None)
    samples = recording.samples()
    assert samples.shape == (16_000,)
    assert np.abs(np.fft.rfft(samples)).argmax() == 440
    assert samples.std() == pytest.approx(0.3 / 2**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("tier", "labels"),
    [
        ("phones", "sil ʃ ɑ̃ ɡ y ɔ ɛ̃ ʁ j spn"),
        ("ann - phones", "sil ʃ ɑ̃ ɟ y o œ̃ ʁ j spn"),
        ("PhonAlign", "# S a~ g y O/ U~/ R j laugh"),
        ("MAU", "<p:> S a~ g y O 9~ R j <usb>"),
    ],
)
@pytest.mark.parametrize(("form", "encoding"), [("long", "utf-8-sig"), ("short", "utf-16")])
def test_label_sets_agree(tmp_path, french, tier, labels, form, encoding):
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("words", [(0, 1, "word")], 0, 1))
    grid.addTier(textgrid.IntervalTier(tier, timed(labels), 0, 1))
    path = tmp_path / "a.TextGrid"
    grid.save(str(path), f"{form}_textgrid", includeBlankSpaces=True)
    path.write_text(path.read_text("utf-8"), encoding)
    assert names(read_alignment(path, french, "ann"), french) == "sil ʃ ɑ̃ g y Ô µ ʁ j ?"


def test_lbl_closes_small_gaps_and_drops_empty_intervals(tmp_path, french):
    path = tmp_path / "a.lbl"
    path.write_text("0 0.09 ##\n0.1 0.1 [new_sentence]\n0.1 0.19 uu\n\n0.2 0.29 yy\n0.5 0.6 ou\n")
    segments = read_alignment(path, french)
    assert names(segments, french) == "sil y j u"
    at = segments.at(np.array([0.195, 0.4, 0.7]))
    assert at.tolist() == [french.classes.index("y"), UNLABELLED, UNLABELLED]


def test_affricates_are_halved_and_stress_is_dropped(tmp_path, french):
    write_textgrid(path := tmp_path / "a.TextGrid", {"phones": timed("tʃ a")}, 0.2)
    segments = read_alignment(path, french)
    assert names(segments, french) == "t ʃ a"
    assert segments.ends == pytest.approx([0.05, 0.1, 0.2])
    english = Language.load("english")
    write_textgrid(path, {"phones": timed("HH AH0 L OW1")}, 0.4)
    assert names(read_alignment(path, english), english) == "HH AH L OW"


def test_every_faulty_file_is_named_before_training(tmp_path, tone, command):
    corpus = tmp_path / "corpus"
    for name, tiers, seconds in [
        ("good", {"phones": timed("a b")}, 1),
        ("unknown", {"phones": timed("a θ")}, 1),
        ("tierless", {"words": timed("a b")}, 1),
        ("long", {"phones": timed("a b")}, 2),
        ("cut", {"phones": timed("a b a b a b a b a b")}, 1),
    ]:
        audio = tone(corpus / "ann" / f"{name}.wav")
        write_textgrid(audio.with_suffix(".TextGrid"), tiers, seconds)
    cut = corpus / "ann" / "cut.TextGrid"
    cut.write_text(cut.read_text().split("intervals [5]")[0])
    (corpus / "ann" / "noise.wav").write_text("not audio")
    message = command("train", corpus, "--run", tmp_path / "run")
    assert "5 file(s)" in message
    assert "unknown.TextGrid: unknown phone 'θ'" in message
    assert "tierless.TextGrid: no phone tier" in message
    assert "long.TextGrid: the alignment (2.00 s) is longer than its audio (1.00 s)" in message
    assert "cut short" in message
    assert "noise.wav" in message
    assert not (tmp_path / "run").exists()


def test_manifest_as_a_spreadsheet_saves_it(tmp_path, tone, french):
    for visit in ("may", "june"):
        tone(tmp_path / visit / "a.wav")
    write_textgrid(tmp_path / "may" / "a.TextGrid", {"phones": timed("a b")}, 1)
    manifest = tmp_path / "list.csv"
    rows = "My corpus;;\n\nSpeaker;AUDIO;Text\n007;may\\a.wav;été\n;;\n007;june/a.wav;\n"
    manifest.write_text(rows, "utf-16")
    june, may = read_corpus(manifest, french)
    assert (may.name, may.speaker, may.text, june.name) == ("007/may/a", "007", "été", "007/june/a")
    assert names(may.segments, french) == "a b sil"
    assert june.segments is None


def test_one_file_cannot_belong_to_two_speakers(tmp_path, tone):
    tone(tmp_path / "a.wav")
    (tmp_path / "list.csv").write_text("audio,speaker\na.wav,ann\na.wav,bob\n")
    with pytest.raises(ncd.NcdError, match="listed twice"):
        read_corpus(tmp_path / "list.csv", None)
    with pytest.raises(ncd.NcdError, match="belongs to no speaker"):
        read_corpus(tmp_path, None)


@pytest.mark.parametrize(("name", "classes", "rows"), [("french", 32, 30), ("english", 40, 39)])
def test_every_phone_has_a_row_of_traits(name, classes, rows):
    language = Language.load(name)
    assert len(language.classes) == classes
    assert set(language.trait_rows[1:]) == set(language.concepts().classes)
    assert len(language.concepts().classes) == rows
