"""Runs in a sandbox, and answers with a request's headers: echo_headers.py PORT [CERT KEY]"""

import socket
import sys

listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
if sys.argv[2:]:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[2:])
    listener = context.wrap_socket(listener, server_side=True)
print(flush=True)
while True:
    with listener.accept()[0] as client:
        head = client.recv(65536).lower()
        client.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(head), head))
