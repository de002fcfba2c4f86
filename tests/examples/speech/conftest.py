import subprocess
import sys

import numpy as np
import pytest

for module in (
    "soundfile",
    "soxr",
    "praatio",
    "soundswallower",
    "kaldi_native_fbank",
    "transformers",
):
    pytest.importorskip(module, reason="needs the extra `speech`")


@pytest.fixture(scope="session")
def french():
    from examples.speech_phones.language import Language

    return Language.load("french")


@pytest.fixture(scope="session")
def command():
    """Run the command line; give "" on success, and the message of an error."""
    from examples.speech_phones.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code or ""

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, pytestconfig):
    """What `reproduce --tiny` writes. espeak-ng repeats itself only in a new process."""
    out = tmp_path_factory.mktemp("tiny")
    arguments = ["-m", "examples.speech_phones", "reproduce", "--tiny", "--out", out]
    subprocess.run([sys.executable, *arguments], cwd=pytestconfig.rootpath, check=True)
    return out


@pytest.fixture
def tone():
    """Write a 440 Hz tone."""
    import soundfile

    def write(path, seconds=1.0, rate=16_000, channels=1):
        path.parent.mkdir(parents=True, exist_ok=True)
        wave = 0.3 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)
        soundfile.write(path, np.tile(wave[:, None], channels), rate)
        return path

    return write
