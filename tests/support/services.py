"""A web server to run as a service."""

from urllib.parse import urlsplit

from sandbank import Service

WEB = Service("python3 -m http.server 8000", ready=8000)


def fetch(server, url):
    """The status with which `server` answers a port's URL, whichever node gave that."""
    parts = urlsplit(url)
    return server.call("GET", f"{parts.path}?{parts.query}", headers={"Host": parts.netloc}).status
