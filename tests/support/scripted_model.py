"""Stands in for a model behind OpenAI's Responses API. It runs until standard input ends.

Its arguments are a folder, a certificate and its private key. It has the agent run each command in
the folder's `script.json`, and then says that it is done. It adds each request to the file `seen`.
"""

import http.server
import json
import ssl
import sys
import threading
from pathlib import Path

FOLDER = Path(sys.argv[1])
SCRIPT = json.loads((FOLDER / "script.json").read_text())


def next_item(turn):
    if turn < len(SCRIPT["commands"]):
        call = {"type": "function_call", "call_id": f"call_{turn}", "name": "exec_command"}
        arguments = {"cmd": SCRIPT["commands"][turn], "yield_time_ms": 30_000}
        return call | {"arguments": json.dumps(arguments)}
    text = {"type": "output_text", "text": "The tests pass now."}
    return {"type": "message", "role": "assistant", "id": "last", "content": [text]}


class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        outputs = [it["output"] for it in request["input"] if it["type"] == "function_call_output"]
        key = self.headers["Authorization"]
        with (FOLDER / "seen").open("a") as seen:
            print(json.dumps({"key": key, "outputs": outputs}), file=seen)
        if key != f"Bearer {SCRIPT['key']}":
            self.send_error(401)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        response = {"id": f"response_{len(outputs)}"}
        for event in [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": next_item(len(outputs))},
            {"type": "response.completed", "response": response},
        ]:
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(*sys.argv[2:])
server = http.server.ThreadingHTTPServer(("", 9444), Model)
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
