"""A real S3 server on loopback, a proxy that makes it slow or faulty, and machines that share no folder."""

import http.client
import json
import os
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import chdir, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import ROOT, command, free_port, until

WRITER = {"AWS_ACCESS_KEY_ID": "test-writer", "AWS_SECRET_ACCESS_KEY": "test-writers-secret"}
READER = {"AWS_ACCESS_KEY_ID": "test-reader", "AWS_SECRET_ACCESS_KEY": "test-readers-secret"}


class Server:
    def __init__(self, folder):
        import s3fs

        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.port = self.ports["s3.port"]
        self.variables = WRITER | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        rights = [(WRITER, ["Admin", "Read", "List", "Write"]), (READER, ["Read", "List"])]
        identities = [
            {
                "name": actions[0],
                "credentials": [dict(zip(("accessKey", "secretKey"), keys.values()))],
                "actions": actions,
            }
            for keys, actions in rights
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.files = s3fs.S3FileSystem(
            key=WRITER["AWS_ACCESS_KEY_ID"],
            secret=WRITER["AWS_SECRET_ACCESS_KEY"],
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def __enter__(self):
        self.start()
        until(self._works)
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        flags = self.ports | {"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        flags |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "master.peers": "none"}
        flags |= {"volume.max": 1000, "master.volumeSizeLimitMB": 1024, "volume.preStopSeconds": 0}
        flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        with (self.folder / "log").open("a") as log:
            argv = [ROOT / ".venv-s3/bin/weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            self.process = subprocess.Popen(argv, cwd=self.folder, stdout=log, stderr=log)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _works(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(Exception):
            http.client.HTTPConnection("127.0.0.1", self.port).connect()
            self.files.pipe_file(f"{self.new_bucket()}/trial", b"-" * 5000)
            return True

    def new_bucket(self):
        self.files.mkdir(url := f"s3://lab-{uuid.uuid4().hex[:8]}")
        return url

    def download(self, url, folder):
        """As a user would. Returns the folder, which gets the link that a bucket lacks."""
        self.files.get(f"{url}/", f"{folder}/", recursive=True)
        if steps := sorted(Path(folder).glob("checkpoints/step_*/state.json")):
            Path(folder, "checkpoints/latest").symlink_to(steps[-1].parent.name)
        return Path(folder)


class Proxy(ThreadingHTTPServer):
    """`fault` gets each request's method and path. It may wait, and may return a status to answer with."""

    def __init__(self, server, fault=lambda method, path: None):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target = server.port
        self.fault = fault
        self.requests = []
        self.variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """Its clients get killed."""

    def fetched(self):
        return [path for method, path in self.requests if method == "GET" and "?" not in path]


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if status := self.server.fault(self.command, self.path):
            code = {500: "InternalError", 503: "SlowDown"}.get(status, status)
            content = f"<Error><Code>{code}</Code><Message>Try again</Message></Error>".encode()
            headers = [("Content-Length", len(content))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.target)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = upstream.getresponse()
            status, content = answer.status, answer.read()
            headers = [pair for pair in answer.getheaders() if pair[0] not in ("Transfer-Encoding", "Content-Length")]
            headers.append(("Content-Length", answer.getheader("Content-Length", len(content))))
        self.send_response_only(status)
        for pair in headers:
            self.send_header(*pair)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *_):
        pass


def slowed(seconds, name="safetensors"):
    """A fault for the proxy."""
    return lambda method, path: time.sleep(seconds) if method == "PUT" and name in path else None


@contextmanager
def machine():
    """An empty working directory."""
    with chdir(disk := Path(tempfile.mkdtemp(dir=".")).resolve()):
        yield disk


def on_nodes(argv, ranks_on_a_node=1):
    """A target for Job, whose nodes each have a working directory of their own."""

    def target():
        node = Path(f"node{int(os.environ['RANK']) // ranks_on_a_node}")
        node.mkdir(exist_ok=True)
        os.chdir(node)
        command(argv)

    return target
