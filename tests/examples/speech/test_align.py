import logging

import numpy as np
import pytest
import soundfile
from praatio import textgrid

import ncd
from examples.speech_phones import aligner as aligner_module
from examples.speech_phones import espeak, search
from examples.speech_phones.align import align
from examples.speech_phones.aligner import Aligner
from examples.speech_phones.alignments import to_segments
from examples.speech_phones.corpus import RATE, Recording, checked, read_corpus
from examples.speech_phones.disorders import DISORDERS
from examples.speech_phones.language import UNLABELLED, Language

FIRST = "le vigneron cherche des oiseaux blancs dans la montagne"
SECOND = "ma cousine dessine un gâteau rond chaque jeudi"
OTHER = "ton grand frère a conduit trois chevaux loin de la ville"


@pytest.fixture(scope="module")
def aligner(french):
    return Aligner(french)


def say(*texts):
    """The samples, the synthesiser's own phones, and each text's start and end."""
    waves, phones, spans = [], [], []
    for text in texts:
        start = sum(map(len, waves)) / RATE
        samples, said = espeak.speak(text, "fr", 150)
        said = [(start + a, start + b, label) for a, b, label in said if label]
        waves.append(np.pad(samples, (0, RATE // 4)))
        phones += said
        spans.append((said[0][0], said[-1][1]))
    return np.concatenate(waves), phones, spans


@pytest.fixture
def place(tmp_path, aligner):
    def run(samples, text):
        soundfile.write(tmp_path / "a.wav", samples, RATE, "FLOAT")
        return aligner.place(checked(Recording("a", "a", tmp_path / "a.wav", text=text), None))

    return run


def classes(phones, language, start, end):
    return to_segments(phones, language).at(np.arange(start + 0.005, end, 0.01))


def agreement(found, truth, language, start, end):
    """espeak-ng counts a stop's closure with the phone before it, so 0.55 is good."""
    expected = classes(truth, language, start, end)
    return np.mean((classes(found.tiers["phones"], language, start, end) == expected)[expected > 0])


def marked(found, start, end):
    spans = [(a, b) for a, b, label in found.tiers["phones"] if label == "spn"]
    return sum(max(min(b, end) - max(a, start), 0) for a, b in spans) / (end - start)


def labels(path, tier):
    return [entry.label for entry in textgrid.openTextgrid(str(path), False).getTier(tier).entries]


def test_liaison_needs_a_following_vowel(aligner):
    words = aligner.lexicon.words("Les amis, les chats. Les, ours ! Les [rire] amis. L’eau, huit")
    assert [word.text for word in words[-3:]] == ["l'", "eau", "huit"]
    assert [bool(word.linked) for word in words if word.text == "les"] == [True, *[False] * 3]
    assert ("uy", "ii", "tt") in words[-1].plain


@pytest.mark.parametrize("strength", [0, 1])
def test_the_synthesisers_phones_are_found_even_in_a_disorder(place, french, strength):
    samples, truth, _ = say(FIRST, SECOND)
    segments, rng = to_segments(truth, french), np.random.default_rng(0)
    for disorder in DISORDERS.values():
        samples = disorder.apply(samples, segments, french.classes, strength, rng)
    found = place(samples, f"{FIRST}. {SECOND}")
    assert (found.words, found.unplaced) == (17, [])
    assert agreement(found, truth, french, 0, truth[-1][1]) > 0.55 - 0.1 * strength


def test_a_badly_pronounced_word_keeps_its_place_and_its_right_phones(place):
    found = place(say(SECOND.replace("cousine", "toudine").replace("gâteau", "ado"))[0], SECOND)
    assert [text for *_, text in found.tiers["words"]] == SECOND.split()
    assert "kuzin" in "".join(label for *_, label in found.tiers["phones"])


def test_a_clip_cut_in_mid_word_gets_only_the_phones_that_it_holds(place):
    samples, truth, _ = say("chocolat dans la grande limousine")
    starts = {label: start for start, _, label in reversed(truth)}
    cut = samples[round(starts["l"] * RATE) : round(starts["z"] * RATE)]
    found = place(cut, "chocolat dans la grande limousine")
    phones = [label for *_, label in found.tiers["phones"]]
    assert not found.unplaced
    assert "l" in phones[:2]
    assert "u" in phones[-2:]
    assert not {"ʃ", "k", "n", "spn"} & set(phones)


@pytest.mark.parametrize(
    ("between", "unplaced"),
    [("", []), ("[il rit]", []), ("<unk>", []), ("((  ))", []), ("日本語", ["日本語"])],
)
def test_speech_that_the_transcript_lacks_is_marked(place, french, between, unplaced):
    samples, truth, spans = say(FIRST, OTHER, SECOND)
    found = place(samples, f"{FIRST} {between} {SECOND}")
    assert found.unplaced == unplaced
    assert marked(found, *spans[1]) > 0.8
    assert min(agreement(found, truth, french, *span) for span in spans[::2]) > 0.5


@pytest.mark.parametrize("at", range(3))
def test_words_that_were_not_said_are_unplaced(place, at):
    texts = [FIRST, SECOND]
    texts.insert(at, extra := "plusieurs pamplemousses superbes")
    assert place(say(FIRST, SECOND)[0], ". ".join(texts)).unplaced == extra.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [(OTHER + " depuis juin avec plaisir", "does not fit"), ("[rire]", "no word")],
)
def test_a_transcript_of_other_speech_is_refused(place, text, message):
    with pytest.raises(ncd.NcdError, match=message):
        place(say(FIRST, SECOND)[0], text)


@pytest.mark.parametrize("length", [1, 200, 900, 3 * RATE])
def test_noise_of_any_length_is_refused(place, length):
    with pytest.raises(ncd.NcdError, match=r"does not fit|no word"):
        place(np.random.default_rng(0).normal(0, 0.1, length), FIRST)


def test_a_transcript_far_longer_than_the_search_reaches(place, french, monkeypatch):
    monkeypatch.setattr(search, "REACH", 700)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.permutation(text.split())) for text in [FIRST, SECOND, OTHER] * 3]
    samples, truth, spans = say(*texts)
    found = place(samples, ". ".join(texts[:4] + texts[5:]))
    assert not found.unplaced
    assert marked(found, *spans[4]) > 0.7
    assert agreement(found, truth, french, *spans[-1]) > 0.5


def test_too_long_a_recording_is_refused_unread(aligner, tmp_path):
    seconds = 60 * aligner_module.LONGEST_MINUTES + 1
    with pytest.raises(ncd.NcdError, match="longer than"):
        aligner.place(Recording("a", "a", tmp_path / "absent.wav", text=FIRST, seconds=seconds))


@pytest.mark.parametrize("name", ["french", "english"])
def test_unplaced_audio_has_no_label(name):
    segments = to_segments([(0, 1, aligner_module.UNPLACED_PHONE)], Language.load(name))
    assert segments.classes.tolist() == [UNLABELLED]


def test_align_reports_unplaced_words_and_replaces_nothing(tmp_path, french, caplog):
    (folder := tmp_path / "in" / "ann").mkdir(parents=True)
    texts = {"a": FIRST, "b": f"{FIRST},\nplusieurs pamplemousses"}
    for name, text in texts.items():
        soundfile.write(folder / f"{name}.wav", say(FIRST)[0], RATE)
        (folder / f"{name}.txt").write_text(text, "utf-8")
    with caplog.at_level(logging.WARNING):
        assert align(folder.parent, french, tmp_path / "out") == []
    assert "2 of their 20 words are unplaced" in caplog.text
    assert "ann/b: 2 of 11 (plusieurs pamplemousses)" in caplog.text
    assert "ann/a" not in caplog.text
    again = read_corpus(tmp_path / "out" / "manifest.csv", french)
    assert [each.text.split() for each in again] == [text.split() for text in texts.values()]
    (folder / "a.TextGrid").write_text("my own work")
    assert align(folder.parent, french, None) == []
    with pytest.raises(ncd.NcdError, match="never replaced"):
        align(folder.parent, french, None, overwrite=True)
    assert (folder / "a.TextGrid").read_text() == "my own work"
    assert (folder / "b.TextGrid").exists()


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
