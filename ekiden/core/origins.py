"""Detects HTTP requests that another site's page made a browser send (CSRF). A server without a key refuses them."""

import socket
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

# No site can have one of these for its own name. The last is how Docker's containers reach their machine's loopback.
_LOCAL_NAMES = "localhost", socket.gethostname().lower(), "host.docker.internal"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def is_cross_origin(method: str, headers: Mapping[str, str]) -> bool:
    """Whether a browser says that another page made the request. A link that the user follows does not count."""
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if origin is None:
        follows_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site in ("cross-site", "same-site") and not follows_link
    if site:  # It is true even behind a proxy that rewrites Host, but is sent only to HTTPS and to loopback.
        return site != "same-origin"
    scheme, _, authority = origin.lower().partition("://")
    port = _DEFAULT_PORTS.get(scheme)
    return not port or authority.removesuffix(port) != headers.get("host", "").lower().removesuffix(port)


def is_foreign_host(host: str) -> bool:
    """Whether a Host header has a name that some site could have pointed at this machine, as in DNS rebinding."""
    try:
        name = (urlsplit(f"//{host}").hostname or "localhost").removesuffix(".")
        if name not in _LOCAL_NAMES and not name.endswith(".localhost"):
            ip_address(name)
    except ValueError:
        return True
    return False
