"""A file server on loopback that can misbehave, and the S3 server that CI starts."""

import os
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


class FileServer(ThreadingHTTPServer):
    """`faults` is a list of "drop", "stall", "flip" or a status; each spoils one request for a shard."""

    daemon_threads = True
    request_queue_size = 128
    absent_status = 404

    def __init__(self, folder, ranges=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.ranges = Path(folder), ranges
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.served = [], []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # clients hang up on purpose

    def shard_bytes(self):
        return sum(size for name, size in self.served if not name.endswith((".index", ".json")))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        path = server.folder / self.path.partition("?")[0].lstrip("/")
        if not path.is_file():
            return self.send_error(server.absent_status)
        fault = server.faults.pop(0) if server.faults and path.suffix not in (".index", ".json") else None
        if isinstance(fault, int):
            return self.send_error(fault)
        data = whole = path.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if server.ranges else None
        if span and int(span[1]) >= len(whole):
            return self.send_error(416)
        self.send_response(206 if span else 200)
        if span:
            data = whole[int(span[1]) : int(span[2] or len(whole)) + 1]
            self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(data) - 1}/{len(whole)}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if fault == "flip":
            data = bytes([data[0] ^ 1]) + data[1:]
        elif fault:
            data, self.close_connection = data[: len(data) // 2], True
        server.served.append((path.name, len(data)))
        self.wfile.write(data)
        if fault == "stall":
            server.closing.wait(60)
        return None


def s3_bucket():
    """A new bucket's URL and the options that reach it."""
    endpoint = os.environ.get("STREAMPACK_TEST_S3")
    if not endpoint:
        pytest.skip("STREAMPACK_TEST_S3 does not name an S3 server; .ci/run starts one")
    s3fs = pytest.importorskip("s3fs")
    options = {"endpoint_url": endpoint, "key": "streampack", "secret": "streampack-test-secret"}
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem(**options, skip_instance_cache=True).mkdir(name)
    return f"s3://{name}", options
