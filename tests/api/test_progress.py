import sys

import dask.array as da
import pytest

import anypca
from anypca._backends import blocks
from tests.contract import make_noise, split_batches

X = make_noise(900, 5)


@pytest.mark.parametrize(
    ("source", "expected"),
    [(X, "0/900"), (split_batches(X, 100), "0/9"), (da.from_array(X, 100), "0/1")],
)
def test_progress_true_shows_a_bar(capsys, source, expected):
    anypca.fit(source, progress=True)
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("progress", "is_terminal", "delay_seconds", "expected"),
    [
        ("auto", True, 0, True),
        ("auto", True, 999, False),
        ("auto", False, 0, False),
        (False, True, 0, False),
    ],
)
def test_auto_shows_a_bar_only_on_a_terminal_after_a_delay(
    capsys, monkeypatch, progress, is_terminal, delay_seconds, expected
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(blocks, "PROGRESS_DELAY_SECONDS", delay_seconds)
    anypca.reduce(X, progress=progress)
    assert ("anypca" in capsys.readouterr().err) == expected


def test_invalid_progress_value():
    with pytest.raises(ValueError, match="True, False or 'auto'"):
        anypca.fit(X, progress="yes")
