"""The real hub clients, against a small server on this machine that speaks the hub's protocol."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from harness import SMALL, free_port, metrics, spawn, stories, write_jsonl

from codsworth import TokenStore

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        files = {str(file.relative_to("hub")): file.read_bytes() for file in Path("hub").rglob("*.*")}
        listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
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
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_after_fetch_no_network_is_needed_and_streaming_gives_the_same_store(hub):
    assert COMMIT in codsworth(hub, "fetch").ok().output
    codsworth(free_port(), "train", *SMALL, "data.dir=fetched", "run.dir=run").ok()
    codsworth(hub, "prepare", "data.dir=streamed", home="other").ok()
    assert len(metrics("run")) == 8 and len(TokenStore("fetched")) + len(TokenStore("fetched", "val")) == 100
    assert TokenStore("fetched").fingerprint == TokenStore("streamed").fingerprint


def test_what_is_missing_offline_names_fetch():
    codsworth(free_port(), "train").refused("codsworth fetch")
