"""A loopback server that speaks as much of the Hub's protocol as fetching one repository needs."""

import hashlib
import json
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

NAME = "someone/things"
COMMIT = "c0ffee" + "0" * 34


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append(path)
        path = path.replace("/api/models/", "/api/datasets/")  # it serves as a model too
        path = f"/datasets{path}" if path.startswith(f"/{NAME}/") else path
        api, parts = f"/api/datasets/{NAME}", path.split("/")
        if self.server.refusals:
            self._send(429, b"", self.server.refusals.pop())
        elif path.startswith(f"/datasets/{NAME}/resolve/"):
            if self._check_out(parts[5]):
                self._file(self.root.joinpath(*parts[6:]))
        elif path == api or path.startswith(f"{api}/revision/"):
            if self._check_out("/".join(parts[6:]) or "main"):
                # The Hub cuts `siblings` short in a large repository, so nothing may rely on it.
                self._json({"id": NAME, "sha": self.commit, "siblings": []})
        elif path.startswith(f"{api}/tree/"):
            if self._check_out(parts[6]):
                self._tree(self.root.joinpath(*parts[7:]))
        else:
            self._missing("EntryNotFound" if NAME in path else "RepoNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self._check_out(urlparse(self.path).path.rpartition("/")[2]):
            self._json(self._entries(self.root.rglob("*")))

    def _check_out(self, revision):
        self.commit = self.server.head if revision == "main" else revision
        self.root = self.server.commits.get(self.commit)
        if self.root is None:
            self._missing("RevisionNotFound")
        return self.root is not None

    def _entries(self, paths):
        return [
            {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(self.root).as_posix(),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(path.read_bytes()).hexdigest() if path.is_file() else "0",
            }
            for path in sorted(paths)
        ]

    def _tree(self, folder):
        if not folder.is_dir():
            return self._missing("EntryNotFound")
        is_recursive = "recursive=true" in self.path.lower()
        return self._json(self._entries(folder.glob("**/*" if is_recursive else "*")))

    def _file(self, path):
        if not path.is_file():
            return self._missing("EntryNotFound")
        if self.command == "GET" and self.server.faults:
            return self._send(self.server.faults.pop(), b"", {})
        content = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": self.commit}
        if span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            return self._send(206, content[int(first) : int(last or len(content)) + 1], headers)
        return self._send(200, content, headers)

    def _missing(self, code):
        self._send(404, b"", {"X-Error-Code": code})

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, content, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent[getattr(self, "commit", None)] += len(content)
            self.wfile.write(content)


class _Hub(ThreadingHTTPServer):
    @contextmanager
    def committing(self):
        """Yields a copy of the newest commit's folder, which then becomes the newest commit."""
        commit = hashlib.sha1(self.head.encode()).hexdigest()
        folder = self.root.with_name(f"{self.root.name}-{commit}")
        yield shutil.copytree(self.commits[self.head], folder)
        self.commits[commit] = folder
        self.head = commit


@contextmanager
def serve_dataset(root, faults=()):
    """Serves `root` as hf://NAME. The first downloads answer with the statuses in `faults`."""
    with _Hub(("127.0.0.1", 0), _Handler) as server:
        server.root, server.faults, server.requests = root, list(faults), []
        server.head, server.commits = COMMIT, {COMMIT: root}
        server.bytes_sent = Counter()  # by commit
        server.refusals = []  # the headers with which the next requests are told to wait
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root.parent / "hf-home"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
