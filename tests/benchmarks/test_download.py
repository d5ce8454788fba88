"""A failed model download skips the tests that need the model."""

import http.server
import threading

import pytest

from benchmarks import datasets
from tests import hub

MODEL = "anypca-tests/missing-model"


@pytest.fixture
def set_hub_status(monkeypatch, tmp_path):
    """A function that sets the HTTP status of a local hub. With None, the hub never responds."""
    pytest.importorskip("huggingface_hub")
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if server.status is None:
                finished.wait()
            else:
                self.send_error(server.status)

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        hub._get_download_error.cache_clear()
        yield lambda status: setattr(server, "status", status)
        finished.set()
        server.shutdown()


def test_http_error_skips_with_the_reason(set_hub_status):
    set_hub_status(403)
    with pytest.raises(pytest.skip.Exception, match=f"{MODEL} could not be downloaded: .+"):
        hub.require_model(MODEL)


def test_unresponsive_hub_times_out(set_hub_status):
    set_hub_status(None)
    with pytest.raises(FileNotFoundError, match="timed out after 1 s"):
        datasets.download_files(MODEL, ["config.json"], timeout_seconds=1)
