"""Stores on a web server, which listens on the loopback address only."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import ncd

pytest.importorskip("aiohttp")
COPY = nn.Sequential(nn.Identity())
VALUES, LABELS = np.arange(40 * 130, dtype="f4").reshape(40, 130), np.arange(40) % 4


class WholeFiles(SimpleHTTPRequestHandler):
    """Python's server ignores ranges. Like most hosts, this one also lists no folder."""

    def list_directory(self, path):
        self.send_error(403)

    def log_message(self, *_):
        pass


class Ranges(WholeFiles):
    def do_GET(self):
        file = Path(self.translate_path(self.path))
        if "Range" not in self.headers or not file.is_file():
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if not (data := file.read_bytes()[first : last + 1]):
            return self.send_error(416)
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture(params=[WholeFiles, Ranges])
def url(request, tmp_path, small_bands):
    ncd.record(COPY, [(VALUES, LABELS)], "0", store=tmp_path / "run.zarr")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(request.param, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/run.zarr"
        server.shutdown()


def test_a_store_on_the_web_is_read_and_never_written(url):
    acts = ncd.open(url)
    np.testing.assert_array_equal(acts["0"], VALUES)
    assert acts.samples["item"].tolist() == list(range(40))
    assert ncd.verify(f"{url}/") == 11
    with pytest.raises(ncd.StoreError, match="no store"):
        ncd.open(f"{url}2")
    with pytest.raises(ncd.StoreError, match="can only be read"):
        ncd.record(COPY, [(VALUES, LABELS)], "0", store=url, overwrite=True)


def test_a_failing_server_is_told_from_damage(url, tmp_path):
    acts, shard = ncd.open(url), tmp_path / "run.zarr/0/c/1/0"
    with pytest.MonkeyPatch.context() as patch:
        for handler in (WholeFiles, Ranges):
            for method in ("do_GET", "do_HEAD"):
                patch.setattr(handler, method, lambda self: self.send_error(503))
        for action in (lambda: ncd.open(url), lambda: acts["0"].values):
            with pytest.raises(ncd.StoreError, match=r"^Cannot read .*503"):
                action()
    shard.write_bytes(shard.read_bytes()[: 16 * 44 * 4 + 4])
    with pytest.raises(ncd.StoreError, match=r"damaged.*0/c/1/0"):
        ncd.verify(url)
    shard.unlink()
    with pytest.raises(ncd.StoreError, match="0/c/1/0 is missing"):
        ncd.verify(url)
