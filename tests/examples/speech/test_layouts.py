import shutil

import numpy as np
import pytest
import soundfile

import ncd
from examples.speech_phones import espeak
from examples.speech_phones.align import align
from examples.speech_phones.corpus import RATE, empty_speakers, list_recordings, read_corpus
from examples.speech_phones.language import Language

TEXTS = ("SHE SELLS FRESH FISH IN THE MORNING", "A BIG DOG RAN DOWN THE LONG ROAD")


@pytest.fixture(scope="module")
def english():
    return Language.load("english")


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text, "utf-8")
    return folder


def speech(text):
    return espeak.speak(text.lower(), "en-us", 150)[0]


def check_aligning(corpus, language, out):
    """Both ways to align give each recording the phones of its own text."""
    assert align(corpus, language, out) == []
    assert all(each.segments is None for each in read_corpus(corpus, language))
    assert align(corpus, language, None) == []
    inside, outside = (read_corpus(path, language) for path in (corpus, out / "manifest.csv"))
    for recordings in (inside, outside):
        assert [each.words() for each in recordings] == list(TEXTS)
        phones = [[language.classes[c] for c in e.segments.classes if c > 0] for e in recordings]
        assert [(each[0], each[-1]) for each in phones] == [("SH", "NG"), ("AH", "D")]
    assert [(e.speaker, e.digest()) for e in inside] == [(e.speaker, e.digest()) for e in outside]


@pytest.mark.parametrize("segments", [True, False])
def test_a_kaldi_folder_is_aligned(tmp_path, english, segments):
    (audio := tmp_path / "recipe" / "my audio").mkdir(parents=True)
    waves = [np.pad(speech(text), (0, 4 * RATE))[: 4 * RATE] for text in TEXTS]
    for name, wave in zip(("one", "two", "both"), [*waves, np.concatenate(waves)], strict=True):
        soundfile.write(audio / f"{name}.flac", wave, RATE)
    data = write(
        tmp_path / "recipe" / "data" / "train",
        wav_scp=f"u.1 my audio/one.flac\r\n\nu.2\t{audio}/two.flac \n",
        text=f"u.2 {TEXTS[1]}\nu.1 {TEXTS[0]}\n",
        utt2spk="u.1 ann\nu.2 bob\n",
    )
    if segments:
        write(data, wav_scp="r my audio/both.flac", segments="u.1 r 0 4.0\nu.2 r 4.0 -1\n")
    check_aligning(data, english, tmp_path / "out")
    assert (empty_speakers(data), len(list(audio.iterdir()))) == ([], 3)
    if segments:
        write(data, segments="u.1 r 0.5 4.0\nu.2 r 4.0 -1\n")
        assert [each.alignment is None for each in list_recordings(data)] == [True, False]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav_scp": "u touch ran |"}, "never run. Put the audio file's own path"),
        ({"wav_scp": "u wavs.ark:1234"}, "archive"),
        ({"wav_scp": "u b.wav"}, "b.wav is not in that folder"),
        ({"wav_scp": "u a.wav\nu a.wav"}, "Line 2 lists u again"),
        ({"utt2spk": "v ann"}, r"that utt2spk lacks \(u\)"),
        ({"utt2spk": "u"}, "nothing follows 'u'"),
        ({"text": "v hello"}, r"that wav.scp lacks \(v\)"),
        ({"segments": "u r 0 1"}, r"that wav.scp lacks \(r\)"),
        ({"segments": "u u 0 1 B"}, "channel"),
        ({"segments": "u u 0 1000"}, "no such span"),
        ({"segments": "u u 0.5 0.2"}, "no such span"),
        ({"segments": "u u 0 nan"}, "no such span"),
    ],
)
def test_a_faulty_kaldi_folder_is_refused(tmp_path, tone, monkeypatch, files, message):
    monkeypatch.chdir(tone(tmp_path / "a.wav").parent)
    write(tmp_path, **{"wav_scp": "u a.wav", "utt2spk": "u ann"} | files)
    with pytest.raises(ncd.NcdError, match=message):
        read_corpus(tmp_path, None)
    assert not (tmp_path / "ran").exists()


def test_a_relative_path_with_two_meanings_is_refused(tmp_path, tone):
    tone(tmp_path / "a.wav"), tone(tmp_path / "data" / "a.wav")
    with pytest.raises(ncd.NcdError, match="could be"):
        read_corpus(write(tmp_path / "data", wav_scp="u a.wav", utt2spk="u ann"), None)
    (tmp_path / "a.wav").unlink()
    with pytest.raises(ncd.NcdError, match=r"Kaldi data folders \(data\)"):
        read_corpus(tmp_path, None)


def test_librispeech_at_any_level(tmp_path, english, tone):
    root = write(tmp_path / "download" / "LibriSpeech", README_TXT="")
    for subset, speaker, text in zip(("train-clean-5", "dev-clean"), (19, 84), TEXTS, strict=True):
        name = f"{speaker}-198"
        chapter = write(root / subset / str(speaker) / "198")
        (chapter / f"{name}.trans.txt").write_text(f"{name}-0000 {text}\n")
        soundfile.write(chapter / f"{name}-0000.flac", speech(text), RATE)
    write(root / "books")
    both = ["19/198/19-198-0000", "84/198/84-198-0000"]
    for path in (root.parent, root, root / "train-clean-5", root / "train-clean-5" / "19"):
        names = both if path in (root, root.parent) else both[:1]
        found = [(each.name, each.speaker, each.text) for each in list_recordings(path)]
        assert found == [(name, name[:2], text) for name, text in zip(names, TEXTS, strict=False)]
        assert empty_speakers(path) == []
    check_aligning(root, english, tmp_path / "out")
    tone(root / "renamed" / "ann" / "a.wav")
    with pytest.raises(ncd.NcdError, match="among LibriSpeech's subsets"):
        list_recordings(root)


def test_empty_speakers(tmp_path, tone):
    tone(tmp_path / "ann" / "may" / "a.wav")
    write(tmp_path / "bob", a_txt="hello"), write(tmp_path / ".git")
    assert empty_speakers(tmp_path) == ["bob"]
    assert empty_speakers(tmp_path / "bob" / "a.txt") == []


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_a_manifests_span_is_that_part_of_its_file(tmp_path, suffix):
    times = np.arange(6 * RATE) / RATE
    soundfile.write(tmp_path / f"a.{suffix}", 0.3 * np.sin(400 * times**2), RATE)
    rows = "".join(f"a.{suffix};ann;{span}\n" for span in (";", "1,5;2,25", "5;6,2"))
    write(tmp_path, list_csv="audio;speaker;Start;End\n" + rows, a_txt="of the whole", a_lbl="")
    whole, middle, last = read_corpus(tmp_path / "list.csv", None)
    assert [middle.seconds, last.seconds] == [0.75, 1]
    assert np.abs(middle.samples() - whole.samples()[24_000:36_000]).max() < 1e-3
    assert np.abs(last.samples() - whole.samples()[80_000:]).max() < 1e-3
    assert (whole.words(), middle.words(), middle.alignment) == ("of the whole", "", None)
    assert len({each.digest() for each in (whole, middle, last)}) == 3


def test_a_digest_follows_the_content_and_not_the_name(tmp_path, tone):
    path = tone(tmp_path / "ann" / "a.wav", seconds=40)
    shutil.copy(path, tone(tmp_path / "bob" / "b.wav"))
    first, second = list_recordings(tmp_path)
    assert first.digest() == second.digest()
    path.write_bytes(path.read_bytes() + b"\1\1")
    assert first.digest() != second.digest()


def test_half_a_span_is_refused(tmp_path):
    write(tmp_path, list_csv="audio,speaker,start,end\na.wav,ann,,2\n")
    with pytest.raises(ncd.NcdError, match="only one of"):
        list_recordings(tmp_path / "list.csv")
