import numpy as np
import pytest
import soundfile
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
        ("PhonAlign", "# S a~ g y o U~ r j gb"),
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


@pytest.mark.parametrize(
    "tag", [b"", b"ID3\3\0\0\0\x10\0\0" + bytes(2**18 + 99)], ids=["bare", "tagged"]
)
@pytest.mark.parametrize("noisy", [slice(0, 1), slice(1, 10)])
@pytest.mark.parametrize("header", [True, False])
def test_an_mp3_of_variable_bitrate_is_read_to_its_end(tmp_path, tag, noisy, header):
    wave = np.zeros((10, 44_100))
    wave[noisy] = np.random.default_rng(0).normal(0, 0.2, wave[noisy].shape)
    wave[9] = 0.3 * np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100)
    (path := tmp_path / "ann" / "a.mp3").parent.mkdir()
    soundfile.write(path, wave.ravel(), 44_100, bitrate_mode="VARIABLE", compression_level=0.1)
    data = path.read_bytes()
    second_frame = data.index(data[:2], data.index(b"Xing"))
    path.write_bytes(tag + (data if header else data[second_frame:-50]))
    (recording,) = read_corpus(tmp_path, None)
    samples = recording.samples()
    assert [recording.seconds, len(samples) / 16_000] == pytest.approx([10, 10], abs=0.05)
    assert np.abs(np.fft.rfft(samples[-16_000:])).argmax() == 440


def grid(folder, *tiers, long=True):
    """A TextGrid with times spelled as given, and a point tier before the others."""

    def field(key, value):
        return f"{key} = {value} " if long else str(value)

    def entries(kind, count):
        return [field("xmin", -1), field("xmax", 1), field(f"{kind}: size", count)]

    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "-1 1 ! from 2 to 3"]
    lines += ["tiers? <exists>", field("size", len(tiers) + 1), '"TextTier" "phones"']
    lines += [*entries("points", 1), field("number", 0.5), field("mark", '"a ""5""\nitem [2]:"')]
    for name, intervals in tiers:
        lines += [field("class", '"IntervalTier"'), field("name", f'"{name}"')]
        lines += entries("intervals", len(intervals))
        for number, (start, end, label) in enumerate(intervals, 1):
            lines += [f"intervals [{number}]:"] * long
            lines += [field("xmin", start), field("xmax", end), field("text", f'"{label}"')]
    (folder / "a.TextGrid").write_text("\n".join(lines), "utf-8")
    return folder / "a.TextGrid"


@pytest.mark.parametrize("long", [True, False])
def test_times_with_exponents_and_signs(tmp_path, french, long):
    phones = [(-1, "-2.5e-1", ""), ("-0.25", "5e-05", "a"), ("5E-05", "1e+00", "b")]
    segments = read_alignment(grid(tmp_path, ("phones", phones), long=long), french)
    assert names(segments, french) == "a b"
    assert (segments.starts.tolist(), segments.ends.tolist()) == ([0, 0.00005], [0.00005, 1])


def test_repeated_tier_names_and_the_merged_files_of_sppas(tmp_path, french):
    notes = [("notes", timed("x")), ("notes", timed("y")), ("Phones", timed("l.a S.a|S.A"))]
    phones = [("PhonAlign", [(0, 1, "")]), *[("PhonAlign", timed("l EU S eu"))] * 2]
    assert names(read_alignment(grid(tmp_path, *notes, *phones), french), french) == "l Û ʃ Û"


@pytest.mark.parametrize(
    ("tiers", "message"),
    [
        ([timed("a b"), timed("b a")], "2 different tiers are named 'phones'"),
        ([[(-1, -0.5, "a"), (-0.5, 1, "b")]], "'a' ends at -0.5 s, before the audio"),
        ([[(0, "0,5", "a")]], "line 21 has '0,5'"),
        ([[(0, 0.5, 'a" 0.5 1 "b')]], "more tiers or intervals"),
    ],
)
def test_a_textgrid_that_could_be_misread_is_refused(tmp_path, french, tiers, message):
    with pytest.raises(ncd.NcdError, match=message):
        read_alignment(grid(tmp_path, *[("phones", each) for each in tiers]), french)


@pytest.mark.parametrize("prefix", ["", "ann - "])
@pytest.mark.parametrize(
    ("words", "phones", "expected"),
    [
        ([(0, 0.4, "fini")], "f i ɲ i", "f i n i"),
        ([(0, 0.5, "panier")], "p a ɲ j e", "p a n j e"),
        ([(0, 0.6, "Signifie")], "s i ɲ i f i", "s i ɲ i f i"),
        ([(0, 0.7, "magnanime")], "m a ɲ a ɲ i m", "m a ɲ a n i m"),
        ([(0, 0.3, "ligne"), (0.3, 0.5, "il")], "ʎ i ɲ i l", "l i ɲ i l"),
        ([], "a ɲ o ɲ i", "a ɲ Ô ? i"),
    ],
)
def test_a_palatalised_n_is_told_by_its_word(tmp_path, french, prefix, words, phones, expected):
    path = grid(tmp_path, (f"{prefix}words", words), (f"{prefix}phones", timed(phones)))
    assert names(read_alignment(path, french, "ann"), french) == expected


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
