"""A distant file server on loopback, which costs little more than the copy of its bytes."""

import contextlib
import multiprocessing
import os
import re
import socketserver
import time


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while lines := list(iter(lambda: self.rfile.readline().decode().strip(), "")):
                time.sleep(self.server.delay)
                self.answer(
                    self.server.folder / lines[0].split()[1].lstrip("/"),
                    re.search(r"(?mi)^range: bytes=(\d+)-(\d*)", "\n".join(lines)),
                )

    def answer(self, path, span):
        if not path.is_file():
            self.count(path, 0)
            self.wfile.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            start, end = (int(span[1]), min(int(span[2] or size) + 1, size)) if span else (0, size)
            status = (
                f"206 Partial Content\r\nContent-Range: bytes {start}-{end - 1}/{size}" if span else "200 OK"
            )
            self.count(path, end - start)
            self.wfile.write(
                f'HTTP/1.1 {status}\r\nETag: "1"\r\nContent-Length: {end - start}\r\n\r\n'.encode()
            )
            self.connection.sendfile(file, start, end - start)

    def count(self, path, size):
        counts, at = self.server.counts, 0 if path.suffix in (".bin", ".tar", ".zst") else 2
        with counts.get_lock():
            counts[at] += 1
            counts[at + 1] += size


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 512


@contextlib.contextmanager
def distant_server(folder, delay):
    """Yields its URL and four counts: the requests and bytes of files with tokens, and of the others."""
    context = multiprocessing.get_context("fork")
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.delay, server.counts = folder, delay, context.Array("q", 4)
        process = context.Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", server.counts
        finally:
            process.kill()
            process.join()
