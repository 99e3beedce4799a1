"""A loopback server for a folder, with range requests, ETags and signed URLs, as a bucket has.

It runs in a process of its own, since GDAL may hold Python's lock while it waits for an answer.
"""

import hashlib
import re
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    """A request needs `?sig=secret...`. Files under `plain/` come without an ETag."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        file = Path(unquote(path).lstrip("/"))
        if not query.startswith("sig=secret"):
            return self.send_error(403)
        if not file.is_file():
            return self.send_error(404)
        content = body = file.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted else 200)
        if wanted:
            first = int(wanted[1])
            body = content[first : int(wanted[2]) + 1]
            self.send_header(
                "Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(content)}"
            )
        if file.parts[0] != "plain":
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Gives the server's URL."""
    command = [sys.executable, "-I", __file__]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
