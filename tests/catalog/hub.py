"""As much of the Hugging Face Hub's API as its file system needs, on loopback, for one dataset."""

import hashlib
import json
from urllib.parse import parse_qs, unquote, urlsplit

from tests.servers import FileServer, _Handler

REPOSITORY = "team/chats"


class _HubHandler(_Handler):
    def _entries(self):
        for path in sorted(self.server.folder.rglob("*")):
            name = str(path.relative_to(self.server.folder))
            data = path.read_bytes() if path.is_file() else b""
            kind = "file" if path.is_file() else "directory"
            yield {"type": kind, "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    def _answer(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        if "/resolve/main/" in path:
            self.path = path.partition("/resolve/main")[2]
            return super().do_GET()
        if "/tree/main" not in path:
            return self._answer({"id": REPOSITORY, "sha": "0" * 40})
        folder = path.partition("/tree/main")[2].strip("/")
        is_recursive = "recursive=true" in url.query.lower()
        if not (self.server.folder / folder).is_dir():
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        inside = [entry for entry in self._entries() if entry["path"].startswith(f"{folder}/".lstrip("/"))]
        return self._answer(
            [entry for entry in inside if is_recursive or entry["path"].rpartition("/")[0] == folder]
        )

    def do_POST(self):
        wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self._answer([entry for entry in self._entries() if entry["path"] in wanted])


def hub_server(folder):
    server = FileServer(folder)
    server.RequestHandlerClass = _HubHandler
    return server
