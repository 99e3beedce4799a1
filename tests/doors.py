"""Requests that the tests' own servers must refuse, and the ports that a command has open."""

import http.client
import os
import socket
import sys
from contextlib import closing, suppress

import psutil
import pytest

_NOBODY = 65534
WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Protocol": "prefect",
}
needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or sys.platform != "linux", reason="only root can act as another user"
)


def foreign_headers(port):
    """What a browser sends for pages that the server on this port did not serve."""
    rebound = f"site.invalid:{port}"  # a domain that its owner has pointed at 127.0.0.1
    return [
        {"Host": rebound},
        {"Host": rebound, "Origin": f"http://{rebound}"},
        {"Host": f"127.0.0.1.site.invalid:{port}"},
        {"Origin": "https://site.invalid"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": f"http://localhost:{port + 1}"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ]


def status(port, path, headers=None, body=None, through=None):
    """Of a GET, or of a POST without a Content-Type."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.sock = through
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection.getresponse().status


def strangers_connection(address, port):
    """A socket belongs to the user who made it."""
    os.seteuid(_NOBODY)
    try:
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    finally:
        os.seteuid(0)
    connection.connect((address, port))
    return connection


def listening(pid):
    """The TCP addresses on which a process and its descendants wait for connections."""
    top = psutil.Process(pid)
    found = set()
    for process in (top, *top.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            connections = process.net_connections("tcp")
            found |= {tuple(entry.laddr) for entry in connections if entry.status == "LISTEN"}
    return found
