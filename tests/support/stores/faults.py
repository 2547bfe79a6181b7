"""A proxy that spoils chosen requests. POST to /_fault the JSON of one fault:

    {"match": REGEX, "times": 1, "do": ..., "status": 503, "body": "", "headers": {}}

`match` is sought in "METHOD PATH". `do` is `answer` (with the given reply), `reset`, `lose` (the
store acts, and its reply is lost) or `truncate` (half the reply's body); without it, the request
passes. GET /_fault gives, and forgets, the requests so far and how many faults have not struck.
"""

import contextlib
import http.client
import json
import re

from support.stores.web import Web


class Faults(Web):
    def __init__(self, store_port):
        self.store_port, self.faults, self.requests = store_port, [], []
        super().__init__()

    def serve(self, request):
        if request.path == "/_fault":
            return request.reply(200, {}, self.control(request))
        fault = self.fault_for(f"{request.command} {request.path}")
        action = fault.get("do")
        if action == "answer":
            return request.reply(fault["status"], fault.get("headers", {}), fault.get("body", ""))
        request.close_connection |= bool(action)
        if action != "reset":
            status, headers, body = self.forward(request)
            if action != "lose":
                request.reply(status, headers, body[: len(body) // 2] if action else body)
        return None

    def control(self, request):
        with self.lock:
            if request.command == "POST":
                fault = json.loads(request.body)
                self.faults += [fault] * fault.get("times", 1)
                return {}
            report = {"requests": self.requests, "unused": len(self.faults)}
            self.faults, self.requests = [], []
            return report

    def fault_for(self, line):
        with self.lock:
            self.requests.append(line)
            for fault in self.faults:
                if re.search(fault["match"], line):
                    self.faults.remove(fault)
                    return fault
        return {}

    def forward(self, request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.store_port)) as store:
            store.putrequest(request.command, request.path, True, True)
            for name, value in request.headers.items():
                store.putheader(name, value)
            store.endheaders()
            # A store may refuse before it has read the body.
            with contextlib.suppress(ConnectionError):
                store.send(request.body)
            reply = store.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            for name in ("transfer-encoding", "connection", "keep-alive"):
                headers.pop(name, None)
            return reply.status, headers, reply.read()
