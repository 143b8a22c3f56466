"""The text in a file, and whether its letters are a guess."""

import pytest

from lightning_unlearn.store.text import decode

SENTENCE = "Who is the author of this book, and where was it written?\n"


@pytest.mark.parametrize(
    ("text", "encoding", "guessed"),
    [
        ("x", "ascii", False),
        (SENTENCE * 50, "ascii", False),
        (SENTENCE * 50 + "José\n", "utf-8", False),
        (SENTENCE, "utf-16-le", False),
        (SENTENCE * 50 + "José\n", "cp1252", True),
    ],
    ids=["one letter", "english", "utf-8", "utf-16", "cp1252"],
)
def test_only_bytes_that_are_not_unicode_count_as_a_guess(text, encoding, guessed):
    assert decode(text.encode(encoding)) == (text, guessed)
