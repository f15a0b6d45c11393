"""A file server on loopback that can misbehave, and the S3 server that CI starts."""

import contextlib
import gzip
import os
import re
import socket
import struct
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest


class FileServer(ThreadingHTTPServer):
    """Each of `faults` spoils one request for a shard, or for any file with `spoils_all`.

    A fault is a status, a status with its Retry-After, "reset", "stall", "drip", "flip", "drop" (half of the
    promised body) or "short" (half of a body whose end only the connection marks).
    """

    daemon_threads = True
    request_queue_size = 128
    absent_status = 404
    spoils_all = False
    gzips = False

    def __init__(self, folder, ranges=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.ranges = Path(folder), ranges
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.served, self.asked = [], [], []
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

    def fault_for(self, path, span):
        if self.spoils_all or path.suffix not in (".index", ".json"):
            with contextlib.suppress(IndexError):
                return self.faults.pop(0)
        return None

    def shard_bytes(self):
        return sum(size for name, size in self.served if not name.endswith((".index", ".json")))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        server.asked.append((self.path, self.headers))
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if not path.is_file():
            return self.send_error(server.absent_status)
        fault = server.fault_for(path, self.headers.get("Range"))
        if isinstance(fault, int | tuple):
            status, *wait = fault if isinstance(fault, tuple) else [fault]
            return self.send_empty(status, {"Retry-After": wait[0]} if wait else {})
        if fault == "reset":
            self.close_connection = True
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return os.close(self.connection.detach())
        data = whole = gzip.compress(path.read_bytes(), mtime=0) if server.gzips else path.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if server.ranges else None
        if span and int(span[1]) >= len(whole):
            return self.send_error(416)
        self.send_response(206 if span else 200)
        if span:
            data = whole[int(span[1]) : int(span[2] or len(whole)) + 1]
            self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(data) - 1}/{len(whole)}")
        if server.gzips:
            self.send_header("Content-Encoding", "gzip")
        if fault != "short":
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if fault == "flip":
            data = bytes([data[0] ^ 1]) + data[1:]
        elif fault:
            data, self.close_connection = data[: len(data) // 2], True
        server.served.append((path.name, len(data)))
        while fault == "drip" and data and not server.closing.wait(0.2):
            self.wfile.write(data[:1])
            data = data[1:]
        self.wfile.write(data)
        if fault == "stall":
            server.closing.wait(60)
        return None

    def send_empty(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()


def make_certificate(folder):
    """Returns the files of a self-signed certificate for the loopback address, and of its key."""
    certificate, key = str(folder / "cert.pem"), str(folder / "key.pem")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=worker"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    return certificate, key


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
