"""Pretrained models for tests, which skip if the hub does not deliver them."""

import functools

import pytest

from benchmarks import datasets

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TIMEOUT_SECONDS = 120


def require_model(model, *filenames):
    """Skip the calling test unless the weights and the named files are, or can be, cached."""
    if reason := _get_download_error(model, (datasets.WEIGHTS_FILENAME, *filenames)):
        pytest.skip(reason)


def load_embeddings():
    require_model(MINILM)
    return datasets.load_token_embeddings()


@functools.cache  # an unreachable hub then costs one timeout, not one per test
def _get_download_error(model, filenames):
    try:
        datasets.download_files(model, filenames, TIMEOUT_SECONDS)
    except FileNotFoundError as error:
        return str(error)
    return None
