"""Who may use a server on loopback.

Loopback keeps other machines out, but neither the pages in the user's browser nor the machine's
other users. A page can send a POST or open a WebSocket without asking first, and it can read the
replies too once it points its own domain at 127.0.0.1. The browser's headers give both away.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_CONNECTION_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_ESTABLISHED = "01"


def is_loopback_host(host: str) -> bool:
    """Whether a Host header names this machine. Any port will do, as a tunnel may change it."""
    return _LOOPBACK_HOST.fullmatch(host) is not None


def is_from_foreign_page(headers: Mapping[str, str]) -> bool:
    """Whether a page that this server did not serve made the request. Following a link is fine."""
    origin = headers.get("origin")
    if origin is not None and origin != f"http://{headers.get('host')}":
        return True
    # Pictures, scripts and frames are fetched without an Origin. Another port is "same-site".
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_foreign and headers.get("sec-fetch-dest") != "document"


def is_from_another_user(client_port: int, server_port: int) -> bool:
    """Whether a connection over loopback belongs to neither this user nor root.

    Only Linux lists the owners of connections, so on other systems the answer is no.
    """
    tables = [table.read_text() for table in _CONNECTION_TABLES if table.exists()]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    if not rows:
        return False
    owners = set()
    for _, local, remote, state, _, _, _, owner, *_ in rows:
        is_this = local.endswith(f":{client_port:04X}") and remote.endswith(f":{server_port:04X}")
        if is_this and state == _ESTABLISHED:  # a closed socket is listed as root's
            owners.add(int(owner))
    return not owners or not owners <= {0, os.geteuid()}
