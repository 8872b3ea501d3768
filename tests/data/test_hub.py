"""The real hub clients, against a small server on this machine that speaks the hub's protocol."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote, urlparse

import pytest
from harness import SMALL, free_port, metrics, spawn, stories, write_jsonl
from huggingface_hub.utils import get_session, hf_raise_for_status

from codsworth import TokenStore
from codsworth import hub as our_hub

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    asked: ClassVar[list] = []
    busy: ClassVar[set] = set()  # The first request whose path has one of these words is turned away.

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        files = {str(file.relative_to("hub")): file.read_bytes() for file in Path("hub").rglob("*.*")}
        listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.asked.append(path)
        if word := next((word for word in self.busy if word in path), None):
            self.busy.remove(word)
            self.send_response(429 if "/api/" in path else 503)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/tree/" in path or "/paths-info/" in path:
            body = json.dumps(listing).encode()
        elif path.startswith("/api/datasets/owner/stories"):
            body = json.dumps(
                {"id": "owner/stories", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        else:
            body = files.get(name)
        if body and (wanted := self.headers.get("Range")):
            start, stop = wanted.removeprefix("bytes=").split("-")
            body = body[int(start) : int(stop or len(body)) + 1]
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header(*(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound")))
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET


def codsworth(port, *argv, home="home"):
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(Path(home).resolve())}
    return spawn(
        sys.executable,
        "-m",
        "codsworth",
        *argv,
        "data.source=hf://owner/stories",
        "data.tokenizer=bytes",
        env=environment,
    )


@pytest.fixture
def hub():
    write_jsonl("hub/train.jsonl", stories(100))
    write_jsonl("hub/test.jsonl", ["never trained on"])
    Hub.asked, Hub.busy = [], set()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.slow
def test_after_fetch_no_network_is_needed_and_streaming_gives_the_same_store(hub):
    Hub.busy = {"/api/datasets/owner/stories", "/revision/", "/paths-info/", "train.jsonl"}
    assert COMMIT in codsworth(hub, "fetch").ok().output and not Hub.busy
    codsworth(free_port(), "train", *SMALL, "data.dir=fetched", "run.dir=run").ok()
    codsworth(hub, "prepare", "data.dir=streamed", home="other").ok()
    assert len(metrics("run")) == 8 and len(TokenStore("fetched")) + len(TokenStore("fetched", "val")) == 100
    assert TokenStore("fetched").fingerprint == TokenStore("streamed").fingerprint


@pytest.mark.slow
def test_a_store_is_found_without_the_hubs_cache_and_after_the_dataset_has_moved_on(hub, monkeypatch):
    codsworth(hub, "prepare").ok()
    monkeypatch.setitem(globals(), "COMMIT", "decade" + "0" * 34)
    for port, home in ((free_port(), "cleared"), (hub, "cleared again")):
        assert "Already prepared" in codsworth(port, "prepare", home=home).ok().output
    assert "Preparing" in codsworth(hub, "prepare", f"data.hub_revision={COMMIT}").ok().output


def test_a_capped_fetch_goes_by_the_text_in_compressed_files():
    import pyarrow.parquet

    from codsworth.prepare import remote

    texts = stories(2000)
    files = []
    for number in range(4):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), name := f"{number}.parquet", compression="zstd")
        files.append((name, Path(name).stat().st_size))
    remote.download(left := iter(files), max_tokens=len("".join(texts)) // 5)
    assert len(list(left)) == 1  # It took two, and stopped at the third.


@pytest.mark.parametrize("what", ["data.source=hf://owner/stories", "eval.model=owner/model"])
@pytest.mark.slow
def test_a_gated_repository_asks_for_a_login(hub, monkeypatch, what):
    answer = Hub.do_GET

    def gated(self):
        if self.path.startswith("/api/models/") and "/tree/" not in self.path:
            self.path = "/api/datasets/owner/stories"
        if "/resolve/" not in self.path:
            return answer(self)
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    Path("hub/config.json").write_text("{}")
    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Hub, method, gated)
    codsworth(hub, "fetch", what).refused("is gated", "hf auth login")


def test_what_is_missing_offline_names_fetch():
    codsworth(free_port(), "train").refused("codsworth fetch")


def test_streaming_does_not_ask_the_api_about_each_file(hub):
    for number in range(8):
        write_jsonl(f"hub/train-{number}.jsonl", ["more"])
    program = f"""
from pathlib import Path
from codsworth.prepare import remote
for file in Path("hub").iterdir():
    size = file.stat().st_size
    assert remote.stream("hf://datasets/owner/stories@{COMMIT}/" + file.name, size).read(size) == file.read_bytes()
"""
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub}", "HF_HOME": str(Path("home").resolve())}
    spawn(sys.executable, "-c", program, env=environment).ok()
    assert sum("/api/datasets/" in path for path in Hub.asked) <= 2  # for the repository, and for its one folder


@pytest.mark.parametrize(
    ("status", "headers", "waits"),
    [
        (429, {"Retry-After": "40"}, [40] * 5),
        (429, {"RateLimit": '"api";r=0;t=200'}, [200] * 2),
        (429, {"Retry-After": "86400"}, []),
        (503, {}, [1, 2, 4, 8, 16]),
    ],
)
def test_a_hub_that_stays_busy_is_waited_for_as_it_asks_and_then_named(hub, monkeypatch, status, headers, waits):
    def refuse(self):
        self.send_response(status)
        for header in (headers | {"Content-Length": "0"}).items():
            self.send_header(*header)
        self.end_headers()

    slept = []
    monkeypatch.setattr(Hub, "do_GET", refuse)
    monkeypatch.setattr(our_hub.time, "sleep", slept.append)
    with pytest.raises(our_hub.Unavailable, match=f"the hub answers {status}"):
        our_hub.ask("The dataset", lambda: hf_raise_for_status(get_session().get(f"http://127.0.0.1:{hub}/api")))
    assert slept == waits
