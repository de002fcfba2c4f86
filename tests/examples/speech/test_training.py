from dataclasses import replace

import numpy as np
import pytest
import torch

import ncd
from examples.speech_phones import fit as fitting
from examples.speech_phones.augment import augmented_energies
from examples.speech_phones.corpus import read_corpus
from examples.speech_phones.features import mel_energies, with_context
from examples.speech_phones.network import PapersCnn
from examples.speech_phones.samplers import WindowSampler
from examples.speech_phones.settings import Settings
from examples.speech_phones.split import masked, reference_segments, split_speakers, worth_encoding
from examples.speech_phones.utterances import Filterbank


@pytest.fixture(scope="module")
def recordings(tiny, french):
    return read_corpus(tiny / "synthetic" / "plain", french)


def click(at):
    samples = np.zeros(64_000, np.float32)
    samples[int(at * 16_000)] = 1
    return samples


def test_the_network_has_the_published_size():
    assert sum(each.numel() for each in PapersCnn(32).parameters()) == 9_963_104


def test_convolving_an_utterance_equals_convolving_its_windows():
    torch.manual_seed(0)
    network = PapersCnn(32, width=32).eval()
    rng = np.random.default_rng(0)
    features, wanted = rng.standard_normal((600, 120), np.float32), rng.random(600) < 0.5
    padded = with_context(features)
    windows = np.stack([padded[index : index + 11] for index in np.flatnonzero(wanted)])
    shared = network.dense(torch.cat(list(network.dense_inputs(features, wanted))))
    torch.testing.assert_close(shared, network(torch.from_numpy(windows)))


def test_frames_keep_their_time_under_augmentation():
    assert mel_energies(click(3.505)).sum(axis=1).argmax() == 350
    for seed in range(8):
        (energies,), step = augmented_energies([click(3.505)], np.random.default_rng(seed))
        assert (energies.sum(axis=1).argmax() + 0.5) * step == pytest.approx(3.505, abs=step)


def test_features_ignore_the_recording_level(recordings):
    (loud,) = Filterbank().utterances(recordings[:1])
    (quiet,) = Filterbank().utterances(recordings[:1], lambda each: each.samples() / 100)
    np.testing.assert_allclose(quiet.features, loud.features, atol=1e-2)


def test_split():
    speakers = [f"s{index:02}" for index in range(30)]
    roles = split_speakers(speakers, [], ["s0*"])
    assert [name for name, role in roles.items() if role == "test"] == speakers[:10]
    assert list(roles.values()).count("validation") == 5
    with pytest.raises(ncd.NcdError, match="both validation and test"):
        split_speakers(speakers, ["s01"], ["s0*"])
    with pytest.raises(ncd.NcdError, match="left to train on"):
        split_speakers(speakers[:2], [], [])


def test_training_speakers_share_the_minutes_that_are_encoded(recordings):
    roles = split_speakers(sorted({each.speaker for each in recordings}), [], [])
    kept = worth_encoding(recordings, roles, minutes=0.5)
    training = [each for each in kept if roles[each.speaker] == "train"]
    assert 30 <= sum(each.seconds for each in training) < 36
    assert {each.speaker for each in kept} == set(roles)
    assert len(kept) - len(training) == sum(roles[e.speaker] != "train" for e in recordings)


def test_long_recordings_and_many_speakers_share_the_minutes_fairly(recordings):
    names = [f"{sex}{index:03}" for sex in "fm" for index in range(100)]
    long = [replace(recordings[0], name=name, speaker=name, seconds=600) for name in names]
    kept = worth_encoding(long[90:110], dict.fromkeys(names[90:110], "train"), minutes=60)
    assert [each.seconds for each in kept] == [180] * 20
    kept = worth_encoding(long, dict.fromkeys(names, "train"), minutes=40)
    assert len(kept) == 80
    assert 30 < sum(each.name < "m" for each in kept) < 50
    head = recordings[0].head(1.5)
    np.testing.assert_array_equal(head.samples(), recordings[0].samples()[:24_000])
    assert head.segments.ends[head.segments.classes > 0].max() <= 1.5


def test_the_reference_is_balanced_and_apart_from_training(recordings, french):
    chosen = reference_segments(recordings, french, seed=0)
    assert {name.split("/")[0] for name in chosen} == {each.speaker for each in recordings}
    kept, whole = np.zeros(32), np.zeros(32)
    times = np.arange(0.0005, 10, 0.001)
    for each in recordings:
        reference, training = (
            masked(each, chosen.get(each.name, []), keep=keep).segments.at(times)
            for keep in (True, False)
        )
        assert not ((reference >= 0) & (training >= 0)).any()
        np.testing.assert_array_equal(np.maximum(reference, training), each.segments.at(times))
        kept += np.bincount(reference[reference > 0], minlength=32)
        whole += np.bincount(training[training > 0], minlength=32)
    common = np.argsort(whole)[-20:]
    assert kept[common].std() / kept[common].mean() < whole[common].std() / whole[common].mean() / 2


def test_a_resumed_training_ends_like_an_unbroken_one(recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "STEPS_PER_ROUND", 3)
    settings = Settings(steps=6, batch=16, width=16)

    def fit(name):
        torch.manual_seed(0)
        return fitting.fit(
            PapersCnn(32, 16), WindowSampler(recordings, True), settings, tmp_path / name
        )

    unbroken = fit("a.pt")
    real_round, begun = fitting._round, []

    def interrupted(*arguments):
        begun.append(arguments[3].start)
        if len(begun) == 2:
            raise KeyboardInterrupt
        return real_round(*arguments)

    monkeypatch.setattr(fitting, "_round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit("b.pt")
    resumed = fit("b.pt")
    assert begun == [0, 3, 3]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_run_is_not_resumed_with_other_settings(tiny, command):
    message = command(
        "train",
        tiny / "synthetic" / "plain",
        "--run",
        tiny / "run",
        "--seed",
        1,
        "--encoder",
        "cnn",
    )
    assert "was begun with" in message
    assert "seed 0" in message
