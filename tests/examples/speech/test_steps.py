"""The tiny synthetic reproduction, and `assess` on its run."""

import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch

import ncd
from examples.speech_phones.corpus import read_corpus
from examples.speech_phones.features import mel_energies, with_context
from examples.speech_phones.outputs import new_folder, safe_name
from examples.speech_phones.run import Run
from examples.speech_phones.screening import LEAST_VARIETY_DB, spectral_variety
from examples.speech_phones.traits import signed


def test_the_network_learns_and_has_detectors(tiny):
    accuracy = pd.read_csv(tiny / "run/train/accuracy.csv", index_col="set").loc["test"]
    assert accuracy["accuracy"] > 0.3
    confusion = pd.read_csv(tiny / "run/train/confusion.csv", index_col="phone").to_numpy()
    assert confusion.diagonal()[1:].sum() / confusion[1:].sum() == pytest.approx(
        accuracy["accuracy"]
    )
    summary = pd.read_csv(tiny / "run/dissect/summary.csv")
    assert summary["detectors"].sum() > summary["chance"].sum()


def test_table_1_is_the_correlation_of_the_speakers_table(tiny):
    speakers = pd.read_csv(tiny / "run/compare/speakers.csv", index_col="speaker")
    rating = pd.read_csv(tiny / "synthetic/rated/ratings.csv", index_col="speaker")["simulated"]
    table = pd.read_csv(tiny / "run/compare/table1.csv")
    (r,) = table.query("measure == 'dice' and layer == 'FC3' and family == 'vowel'")["r simulated"]
    assert r == pytest.approx(speakers["dice FC3 vowel"].corr(rating))


def test_accuracy_and_log_posterior_against_a_plain_pass(tiny, french):
    run, name = Run(tiny / "run"), "synthetic_rated_03"
    own = [each for each in read_corpus(tiny / "synthetic/rated", french) if each.speaker == name]
    right, logs = [], []
    for each in run.front_end.utterances(own):
        padded, frames = with_context(each.features), np.flatnonzero(each.labels > 0)
        windows = torch.from_numpy(np.stack([padded[at : at + 11] for at in frames]))
        logs.append(run.network(windows).log_softmax(dim=1).detach().numpy())
        right.append(each.labels[frames])
    right, logs = np.concatenate(right), np.concatenate(logs)
    row = pd.read_csv(tiny / "run/compare/speakers.csv", index_col="speaker").loc[name]
    assert row["accuracy"] == pytest.approx((logs.argmax(axis=1) == right).mean(), abs=0.002)
    assert row["log_posterior"] == pytest.approx(logs[np.arange(len(right)), right].mean(), 1e-3)
    assert row["seconds"] == pytest.approx(len(right) / 100)


def test_intervals_of_table_1_count_people(tiny, tmp_path, command):
    table = pd.read_csv(tiny / "synthetic/rated/ratings.csv").assign(person=list("aabbccddee"))
    table.to_csv(ratings := tmp_path / "ratings.csv", index=False)
    corpus, out = tiny / "synthetic/rated", tmp_path / "out"
    assert (
        command("compare", corpus, "--run", tiny / "run", "--ratings", ratings, "--out", out) == ""
    )
    alone, joined = (pd.read_csv(each / "table1.csv") for each in (tiny / "run/compare", out))
    np.testing.assert_allclose(joined["r simulated"], alone["r simulated"])
    assert joined["low simulated"].mean() < alone["low simulated"].mean() - 0.1
    assert "10 rated speakers are 5 people" in (out / "notes.txt").read_text("utf-8")


def test_seconds_and_shapley_values_add_up_to_the_speakers_score(tiny):
    folder = tiny / "run/regress/simulated"
    score = pd.read_csv(folder / "speakers.csv", index_col="speaker")["ridge regression"]
    rated = pd.read_csv(tiny / "synthetic/rated/ratings.csv", index_col="speaker")["simulated"]
    assert score.corr(rated) > 0.5
    shapley = pd.read_csv(folder / "shapley.csv", index_col="speaker")
    np.testing.assert_allclose(shapley.sum(axis=1).clip(0, 10)[score.index], score, atol=1e-2)
    seconds = pd.read_csv(folder / "seconds.csv").groupby("recording")["score"]
    utterances = pd.read_csv(folder / "utterances.csv", index_col="recording")["score"]
    unclipped = utterances.index[((seconds.min() > 0) & (seconds.max() < 10))[utterances.index]]
    assert len(unclipped) > 2
    np.testing.assert_allclose(seconds.mean()[unclipped], utterances[unclipped], atol=1e-3)


def test_assess(tiny, tmp_path, command):
    source, new, out = tiny / "synthetic/new/synthetic_new_00", tmp_path / "new", tmp_path / "out"
    odd = "=é $a^$ & b"
    shutil.copytree(source, new / odd, ignore=shutil.ignore_patterns("*.TextGrid"))
    shutil.copytree(source, new / "audio", ignore=shutil.ignore_patterns("*.TextGrid", "*.txt"))
    for name in ("brief", "empty", "noise", "silent"):
        (new / name).mkdir()
    shutil.copy(source / "000.flac", new / "brief")
    soundfile.write(new / "noise/a.wav", np.random.default_rng(0).normal(0, 0.1, 160_000), 16_000)
    soundfile.write(new / "silent/a.wav", np.zeros(160_000), 16_000)
    arguments = ["assess", new, "--run", tiny / "run", "--out", out, "--visits", f"audio,{odd}"]
    assert command(*arguments) == ""

    scores = pd.read_csv(out / "speakers.csv", index_col="speaker")
    aligned = pd.read_csv(tiny / "assess/speakers.csv", index_col="speaker").loc[source.name]
    assert dict(scores["simulated"]) == dict.fromkeys([f"'{odd}", "audio"], aligned["simulated"])
    assert list(pd.read_csv(out / "refused.csv")["speaker"]) == [
        "brief",
        "noise",
        "silent",
        "empty",
    ]
    assert list(ncd.tables.read_table(out / "anps.csv")["speaker"]) == [odd]
    page = (out / "speakers" / f"{safe_name(odd)}.html").read_text("utf-8")
    assert "$a^$ &amp; b" in page
    assert "synthetic speech" in page
    assert 'href="../index.html"' in page
    for concept in Run(tiny / "run").dissection.concepts.names:
        assert f">{signed(concept, 1)}<" in page
        assert concept not in page
    assert "Traits need" in (out / "speakers/audio.html").read_text("utf-8")
    assert "+0.0" in next((out / "visits").iterdir()).read_text("utf-8")
    assert "is not empty" in command(*arguments)


def test_assess_cut_joined_and_faulty_audio(tiny, tmp_path, command):
    source, new, out = tiny / "synthetic/new/synthetic_new_00", tmp_path / "new", tmp_path / "out"
    clips = [
        np.pad(soundfile.read(file)[0], 8000, "wrap") for file in sorted(source.glob("*.flac"))
    ]
    for clip in clips:
        clip[:8000] = clip[-8000:] = np.random.default_rng(0).normal(0, 1e-4, 8000)
    clips = [clip[: len(clip) // 160 * 160] for clip in clips]
    joined = np.concatenate(clips)
    audio = {"cut": clips, "joined": [joined], "narrow": [soxr.resample(joined, 2, 1)]}
    for name, waves in audio.items():
        (new / name).mkdir(parents=True)
        for index, wave in enumerate(waves):
            soundfile.write(new / name / f"{index}.wav", wave, 8000 if name == "narrow" else 16_000)
    (new / "joined/0.TextGrid").write_text("damaged")
    for name, share in (("truncated", 0.5), ("zero", 0)):
        (new / name).mkdir()
        data = (source / "000.flac").read_bytes()
        (new / name / "0.flac").write_bytes(data[: int(share * len(data))])
    assert command("assess", new, "--run", tiny / "run", "--out", out) == ""
    scores = pd.read_csv(out / "speakers.csv", index_col="speaker")["simulated"]
    assert scores["joined"] == pytest.approx(scores["cut"], abs=0.2)
    seconds = pd.read_csv(out / "seconds.csv")["speaker"].value_counts()
    assert seconds["joined"] == seconds["cut"]
    assert "does not count for Dice and traits" in (out / "speakers/joined.html").read_text("utf-8")
    reasons = pd.read_csv(out / "refused.csv", index_col="speaker")["reason"]
    assert "8 kHz" in reasons["narrow"]
    assert "damaged audio" in reasons["truncated"]
    assert "empty" in reasons["zero"]


def test_wrong_transcripts_do_not_read_as_a_disorder(tiny, tmp_path, command):
    source, new, out = (
        tiny / "synthetic/plain/synthetic_plain_00",
        tmp_path / "new",
        tmp_path / "out",
    )
    shutil.copytree(source, new / "ann", ignore=shutil.ignore_patterns("*.TextGrid"))
    for file in sorted(new.glob("ann/*.txt"))[1:]:
        file.write_text("[rires]")
    assert command("assess", new, "--run", tiny / "run", "--out", out) == ""
    table = pd.read_csv(out / "speakers.csv")
    assert "not trusted" in table["notes"].item()
    assert not table.columns.str.startswith("dice").any()
    assert "see its notes" in (out / "index.html").read_text("utf-8")


def test_without_detectors_there_is_no_dice(tiny, tmp_path, command):
    run = shutil.copytree(tiny / "run", tmp_path / "run")
    found = Run(run).dissection
    found.evidence["threshold"].loc[{"family": "consonant"}] = (
        abs(found.scores)
        .max("neuron")
        .sel(concept=[name for name in found.concepts.names if name.startswith("consonant")])
        .max()
    )
    found.save(run / "dissect/dissection.ncd", overwrite=True)
    assert command("compare", tiny / "synthetic/new", "--run", run, "--out", tmp_path / "out") == ""
    table = pd.read_csv(tmp_path / "out/speakers.csv")
    assert table["dice FC3 consonant"].isna().all()
    assert table.filter(regex="dice .* consonant").isna().all(axis=None)
    assert table["dice FC3 vowel"].notna().all()


def test_bursts_of_noise_lack_the_variety_of_speech(tiny):
    speech = soundfile.read(tiny / "synthetic/new/synthetic_new_00/000.flac")[0]
    gate = 0.02 + (np.arange(160_000) % 16_000 < 11_000)
    bursts = np.random.default_rng(0).normal(0, 0.05, 160_000) * gate
    assert spectral_variety(mel_energies(bursts)) < LEAST_VARIETY_DB
    assert spectral_variety(mel_energies(speech[3200:-3200])) > LEAST_VARIETY_DB


def test_training_speakers_are_known_under_any_name(tiny, tmp_path, command):
    heard = Run(tiny / "run").speakers("train")[0]
    shutil.copytree(tiny / "synthetic/plain" / heard, tmp_path / "in/alias")
    message = command("compare", tmp_path / "in", "--run", tiny / "run", "--out", tmp_path / "out")
    assert "trained on all of these speakers" in message


@pytest.mark.parametrize("name", ["edited", "mine"])
def test_overwriting_never_replaces_the_users_work(tmp_path, name):
    with new_folder(out := tmp_path / "out", overwrite=False) as folder:
        (folder / "edited").write_text("as written")
    (out / name).write_text("by hand")
    with pytest.raises(ncd.NcdError, match="made or edited"), new_folder(out, True) as folder:
        (folder / name).write_text("new")
    assert (out / name).read_text() == "by hand"


def test_scorers_of_other_detectors_are_refused(tiny, tmp_path, command):
    run = shutil.copytree(tiny / "run", tmp_path / "run")
    found = ncd.load(run / "dissect/dissection.ncd")
    found.evidence["threshold"] = found.evidence["threshold"] + 0.05
    found.save(run / "dissect/dissection.ncd", overwrite=True)
    message = command("assess", tiny / "synthetic/new", "--run", run, "--out", tmp_path / "out")
    assert "Run `regress` again" in message


def test_overwriting_spares_the_users_files_and_survives_a_failure(tmp_path):
    out = tmp_path / "out"
    with new_folder(out, overwrite=False) as folder:
        (folder / "old.csv").write_text("old")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(ZeroDivisionError), new_folder(out, overwrite=True) as folder:
        (folder / "old.csv").write_text(str(1 / 0))
    assert (out / "old.csv").read_text() == "old"
    with new_folder(out, overwrite=True) as folder:
        (folder / "new.csv").write_text("new")
    assert sorted(file.name for file in out.glob("[!.]*")) == ["new.csv", "notes.txt"]
    assert list(tmp_path.iterdir()) == [out]
