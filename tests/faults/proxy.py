"""A loopback proxy that stalls, drops or refuses the connections that it is told to."""

import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

FAULTS = ("stall", "drop", "429", "500")
_BYTES_BEFORE_A_FAULT = 700


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        opening = client.recv(2**16)
        fault = proxy.faults.pop() if proxy.faults and opening.startswith(proxy.target) else None
        with contextlib.suppress(OSError):
            if fault in ("429", "500"):
                headers = "Content-Length: 0\r\nConnection: close\r\n"
                client.sendall(f"HTTP/1.1 {fault} Fault\r\n{headers}\r\n".encode())
                return
            with socket.create_connection(proxy.upstream) as server:
                server.sendall(opening)
                self._relay(client, server, _BYTES_BEFORE_A_FAULT if fault else 2**62)
            while fault == "stall" and client.recv(2**16):
                pass

    def _relay(self, client, server, allowed):
        while allowed > 0:
            source = select.select([client, server], [], [])[0][0]
            if not (data := source.recv(min(allowed, 2**16))):
                return
            (server if source is client else client).sendall(data)
            allowed -= len(data) if source is server else 0


@contextlib.contextmanager
def faulty_proxy(url):
    """Each entry of `.faults` hits one connection whose request starts with `.target`."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.upstream, proxy.faults, proxy.target = ("127.0.0.1", urlsplit(url).port), [], b"GET"
        proxy.url, proxy.daemon_threads = f"http://127.0.0.1:{proxy.server_address[1]}", True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
