"""Tiny encoders with random weights."""

import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers

import ncd
from examples.speech_phones import encoder as encoding
from examples.speech_phones.corpus import RATE, read_corpus
from examples.speech_phones.encoder import Encoder
from examples.speech_phones.run import load_encoder
from examples.speech_phones.utterances import EncoderStates


def save(kind, folder, seed=0):
    torch.manual_seed(seed)
    if kind == "Whisper":
        config = transformers.WhisperConfig(
            **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 48),
            **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
            encoder_layers=3,
            decoder_layers=1,
            init_std=0.1,
        )
        extractor = transformers.WhisperFeatureExtractor()
    else:
        config = getattr(transformers, f"{kind}Config")(
            **dict.fromkeys(["hidden_size", "intermediate_size"], 16),
            **dict.fromkeys(["num_attention_heads", "num_conv_pos_embedding_groups"], 2),
            num_hidden_layers=3,
            num_conv_pos_embeddings=4,
            conv_dim=[8] * 7,
            # As in XLS-R. The others normalise over time.
            feat_extract_norm="layer" if kind == "Wav2Vec2" else "group",
        )
        extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=kind != "Wav2Vec2")
    model = getattr(transformers, f"{kind}Model")(config).eval()
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return model, extractor


def states(encoder, clip):
    acts = encoder.record({"a": clip})
    return np.hstack([acts[layer].values for layer in acts.layers])


def noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, int(seconds * RATE)).astype(np.float32)


@pytest.mark.parametrize("kind", ["Wav2Vec2", "Hubert", "WavLM", "Whisper"])
def test_states_are_the_models_own_hidden_states(kind, tmp_path, monkeypatch):
    model, extractor = save(kind, tmp_path)
    monkeypatch.setattr(encoding, "WINDOW_SECONDS", 30)
    # Whisper's own pass takes 30 s. The first frame is centred 10 ms into the clip.
    clip = noise(30 if kind == "Whisper" else 2)
    heard = np.pad(clip[160:], (0, 160)) if kind == "Whisper" else np.pad(clip, 40)
    inputs = extractor(heard, sampling_rate=RATE, return_tensors="pt")
    with torch.no_grad():
        own = (model.encoder if kind == "Whisper" else model)(**inputs, output_hidden_states=True)
    encoder = Encoder(str(tmp_path), [2, 1])
    expected = torch.cat(own.hidden_states[1:3], dim=2)[0]
    np.testing.assert_allclose(states(encoder, clip), expected, atol=1e-4)
    assert (encoder.frame_seconds, encoder.width) == (0.02, expected.shape[1])
    assert Encoder(str(tmp_path), [1, 2]).weights == encoder.weights


@pytest.mark.parametrize("kind", ["Wav2Vec2", "Whisper"])
def test_frames_keep_their_time_in_a_long_clip(kind, tmp_path):
    save(kind, tmp_path)
    encoder, clip = Encoder(str(tmp_path), [1]), noise(45) / 100
    clip[100] = 1  # It sets the level, so that one more click changes its own frames alone.
    before = states(encoder, clip)
    assert len(before) == 45 * 50
    for at in (7.01, 14.99, 15.01, 44.51):
        clicked = clip.copy()
        clicked[round(at * RATE) - 8 : round(at * RATE) + 8] = 1
        change = np.abs(states(encoder, clicked) - before).sum(axis=1)
        assert (change.argmax() + 0.5) * 0.02 == pytest.approx(at, abs=0.021)
    assert [len(states(encoder, noise(seconds))) for seconds in (0.001, 0.05, 0.111)] == [1, 2, 6]


def test_no_clip_is_encoded_twice(tmp_path, monkeypatch):
    save("Wav2Vec2", tmp_path / "model")
    (tmp_path / "corpus/ann").mkdir(parents=True)
    for index in range(4):
        soundfile.write(tmp_path / f"corpus/ann/{index}.wav", noise(1 + index % 3, index % 3), RATE)
    recordings, encoder = read_corpus(tmp_path / "corpus", None), Encoder(str(tmp_path / "model"))
    expected = [states(encoder, each.samples()) for each in recordings]
    record, encoded = encoder.record, []
    monkeypatch.setattr(encoder, "record", lambda c, s: encoded.extend(c) or record(c, s))
    for some in ([1], [2, 1, 0], [3, 0, 2]):
        kept = EncoderStates(encoder, tmp_path / "states")
        for index, own in zip(some, kept.utterances([recordings[i] for i in some]), strict=True):
            np.testing.assert_array_equal(own.features, expected[index])
        (next((tmp_path / "states").iterdir()) / f"interrupted{some[0]}.zarr").mkdir()
    assert len(encoded) == 3


def test_a_wrong_encoder_is_refused(tmp_path):
    model, _ = save("Wav2Vec2", tmp_path / "model")
    with pytest.raises(ncd.NcdError, match="layers 1 to 3"):
        Encoder(str(tmp_path / "model"), [4])
    model.config.num_hidden_layers = 4
    model.config.save_pretrained(tmp_path / "model")
    with pytest.raises(ncd.NcdError, match="lacks 16 of its weights"):
        Encoder(str(tmp_path / "model"))
    transformers.BertConfig().save_pretrained(tmp_path / "text")
    with pytest.raises(ncd.NcdError, match="is a bert model"):
        Encoder(str(tmp_path / "text"))
    with pytest.raises(ncd.NcdError, match="Cannot load the encoder"):
        Encoder(str(tmp_path))


def test_every_command_works_after_an_encoder(tiny, tmp_path, command):
    save("Whisper", model := tmp_path / "model")
    run, corpora = tmp_path / "run", tiny / "synthetic"
    options = [
        "--encoder",
        model,
        "--steps",
        400,
        "--width",
        64,
        "--layer",
        1,
        "--l2",
        0.001,
        "--minutes",
        1,
    ]
    assert command("train", corpora / "plain", "--run", run, *options) == ""
    assert command("train", corpora / "plain", "--run", run, *options) == ""
    assert "layers [1]" in command("train", corpora / "plain", "--run", run, *options, "--layer", 2)
    assert pd.read_csv(run / "train/accuracy.csv")["accuracy"].min() > 0.2
    assert command("dissect", "--run", run, "--threshold", 0.15) == ""
    kept = sorted(run.glob("states/*/*"))

    # Without any rating, and from transcripts alone.
    new, out = tmp_path / "new", tmp_path / "out"
    shutil.copytree(corpora / "new", new, ignore=shutil.ignore_patterns("*.TextGrid"))
    shutil.copytree(new / "synthetic_new_00", new / "mute", ignore=shutil.ignore_patterns("*.txt"))
    assert command("assess", new, "--run", run, "--out", out) == ""
    table = pd.read_csv(out / "speakers.csv", index_col="speaker")
    assert table["dice FC3 vowel"].between(0.1, 1).tolist() == [True, True]
    assert table["traits judged"].min() > 0
    assert "Traits need 5 s" in pd.read_csv(out / "refused.csv")["reason"].item()

    ratings = ["--ratings", corpora / "rated/ratings.csv"]
    assert command("compare", corpora / "rated", "--run", run, *ratings, "--best-rated") == ""
    assert command("regress", corpora / "rated", "--run", run, *ratings) == ""
    assert "the encoder's states" in pd.read_csv(run / "regress/simulated/shapley.csv")
    assert sorted(run.glob("states/*/*")) == kept  # Other people's speech is not kept in the run.

    save("Whisper", model, seed=1)
    load_encoder.cache_clear()
    assert "have changed" in command("assess", new, "--run", run, "--out", tmp_path / "again")


def test_options_of_the_other_network_are_refused(command):
    assert "--layer does not go" in command(
        "train", "a", "--run", "b", "--encoder", "cnn", "--layer", 2
    )
    assert "--augment does not go" in command("train", "a", "--run", "b", "--augment")


@pytest.mark.pretrained
def test_the_default_encoder_loads():
    encoder = Encoder("openai/whisper-base")
    assert (encoder.layers, encoder.width) == ([4, 5, 6], 1536)
