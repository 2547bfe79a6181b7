"""Start a dev server in a sandbox that may connect nowhere, and fetch a page from it by URL."""

import http.client
from urllib.parse import urlsplit

from sandbank import Network, Sandbox

with Sandbox.create(network=Network(allow=[])) as box:
    box.files.write("index.html", "<h1>Hello from the sandbox</h1>")
    server = box.start("python3 -u -m http.server 8000 --bind 127.0.0.1")
    for piece in server.output():
        if "Serving" in piece.text:
            break

    url = urlsplit(box.url(8000, "/index.html"))
    print("a browser could open", url.geturl())

    # Browsers and curl know that a name under .localhost is this machine. Python may not.
    address = f"127.0.0.1:{url.port}" if f"{url.hostname}".endswith(".localhost") else url.netloc
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    connection = kind(address)
    connection.request("GET", f"{url.path}?{url.query}", headers={"Host": url.netloc})
    print(connection.getresponse().read().decode())
