"""`python -m examples.speech_phones COMMAND`."""

from .cli import main

main()
