"""A mock of Box. POST /_expire ends every access token that it has issued."""

import base64
import hashlib
import itertools
import json
import re
import time
from urllib.parse import parse_qsl

from support.stores.web import Refusal, RsaKey, Web, need

CLIENT, SECRET, TOKEN, USER, ENTERPRISE = (
    "dummyclient",
    "dummysecret",
    "dummysecret-token",
    "7",
    "8",
)
TIME, PART = "2024-05-06T00:08:09-07:00", 8 << 20


def check_digest(request, content):
    digest = base64.b64encode(hashlib.sha1(content).digest()).decode()
    need(request.headers["digest"] == f"sha={digest}", 400, "bad_digest")


class Store(Web):
    def __init__(self, _folder):
        self.numbers, self.key = map(str, itertools.count(100)), RsaKey()
        self.items = {"0": {"type": "folder", "id": "0", "parent": {"id": None}}}
        self.contents, self.sessions, self.assertions = {}, {}, set()
        self.tokens, self.refresh_token = {TOKEN}, "dummysecret-refresh"
        super().__init__()

    def sources(self, url):
        place, app = (
            {"kind": "box", "endpoint_url": url},
            {"client_id": CLIENT, "client_secret": SECRET},
        )
        settings = {"clientID": CLIENT, "clientSecret": SECRET}
        with_key = {**settings, "appAuth": {"publicKeyID": "k1", "privateKey": self.key.pem}}
        token = {"access_token": "expired", "refresh_token": "dummysecret-refresh"}

        def config(settings):
            return json.dumps({"boxAppSettings": settings, "enterpriseID": ENTERPRISE})

        return {
            "keys": {**place, "access_token": TOKEN},
            "refresh": {**place, **app, "token": json.dumps(token)},
            "user": {**place, **app, "box_sub_type": "user", "impersonate": USER},
            "enterprise": {**place, "config_credentials": config(settings), "impersonate": USER},
            "jwt": {**place, "config_credentials": config(with_key), "box_sub_type": "enterprise"},
        }

    def error(self, status, name):
        return {"type": "error", "status": status, "code": name, "error": name, "message": SECRET}

    def answer(self, request):
        line, authorization = f"{request.command} {request.place}", request.headers["authorization"]
        if line == "POST /_expire":
            self.tokens = {TOKEN}
            return 200, {}, {}
        if line == "POST /oauth2/token":
            return 200, {}, self.issue(dict(parse_qsl(request.body.decode())))
        if line.startswith("GET /download/"):
            need(authorization is None, 400, "token_sent_to_another_host")
            return request.ranged({}, self.contents[request.place.rpartition("/")[2]])
        need(authorization in {f"Bearer {token}" for token in self.tokens}, 401, "unauthorized")
        need(request.headers.get("as-user", USER) == USER, 403, "forbidden")
        for pattern, handler in {
            r"GET /2.0/folders/(\d+)/items": self.list,
            r"GET /2.0/(?:file|folder)s/(\d+)": lambda _, id: (200, {}, self.item(id)),
            r"GET /2.0/files/(\d+)/content": self.download,
            r"POST /2.0/folders": self.make_folder,
            r"POST /2.0/files/(\d+)/copy": self.copy,
            r"DELETE /2.0/(?:file|folder)s/(\d+)": self.delete,
            r"(?:POST|PUT) /2.0/(?:file|folder)s/(\d+)/metadata/global/properties": self.describe,
            r"POST /api/2.0/files(?:/(\d+))?/content": self.upload,
            r"POST /api/2.0/files(?:/(\d+))?/upload_sessions": self.begin,
            r"\w+ /api/2.0/files/upload_sessions/(\d+)(?:/parts|/commit)?": self.in_session,
        }.items():
            if found := re.fullmatch(pattern, line):
                return handler(request, *found.groups())
        raise Refusal(405, "method_not_allowed")

    def issue(self, form):
        need((form["client_id"], form["client_secret"]) == (CLIENT, SECRET), 400, "invalid_client")
        answer = {"access_token": f"dummysecret-{next(self.numbers)}", "expires_in": 3600}
        subject = form.get("box_subject_type"), form.get("box_subject_id")
        if form["grant_type"] == "refresh_token":
            need(form["refresh_token"] == self.refresh_token, 400, "invalid_grant")
            answer["refresh_token"] = self.refresh_token = f"dummysecret-{next(self.numbers)}"
            subject = "user", USER
        elif form["grant_type"] != "client_credentials":
            claims = self.key.claims(form["assertion"], "k1")
            need(
                claims.get("iss") == CLIENT and claims["exp"] <= time.time() + 60,
                400,
                "invalid_grant",
            )
            need(claims["jti"] not in self.assertions, 400, "invalid_grant")
            self.assertions.add(claims["jti"])
            subject = claims["box_sub_type"], claims["sub"]
        need(subject in (("user", USER), ("enterprise", ENTERPRISE)), 400, "invalid_grant")
        self.tokens.add(answer["access_token"])
        return answer

    def item(self, id, request=None):
        need(id in self.items, 404, "not_found")
        etag = request and request.headers["if-match"]
        need(etag is None or etag == self.items[id]["etag"], 412, "precondition_failed")
        return self.items[id]

    def children(self, id):
        self.item(id)
        return [item for item in self.items.values() if item["parent"]["id"] == id]

    def check_name(self, parent, name):
        need(name == name.strip() and not re.search(r"[/\\]", name), 400, "item_name_invalid")
        taken = {item["name"].lower() for item in self.children(parent)}
        need(name.lower() not in taken, 409, "item_name_in_use")

    def make(self, kind, place):
        self.check_name(place["parent"]["id"], place["name"])
        id = next(self.numbers)
        self.items[id] = {"type": kind, "id": id, "name": place["name"], "parent": place["parent"]}
        self.items[id] |= {"etag": "0", "modified_at": TIME, "owned_by": {"login": "owner"}}
        return self.items[id]

    def fill(self, item, content, attributes):
        version = next(self.numbers)
        self.contents[version] = content
        item |= {"file_version": {"id": version}, "etag": str(int(item["etag"]) + 1)}
        item |= {"size": len(content), "sha1": hashlib.sha1(content).hexdigest()}
        item["content_modified_at"] = attributes.get("content_modified_at", TIME)
        return item

    def list(self, request, id):
        start = int(request.query.get("marker", 0))
        end, children = start + min(int(request.query["limit"]), 1000), self.children(id)
        marker = str(end) if end < len(children) else None
        return 200, {}, {"entries": children[start:end], "next_marker": marker}

    def download(self, request, id):
        version = request.query.get("version", self.item(id)["file_version"]["id"])
        return 302, {"location": f"http://{request.headers['host']}/download/{version}"}, b""

    def make_folder(self, request):
        return 201, {}, self.make("folder", json.loads(request.body))

    def copy(self, request, id):
        source, place = self.item(id), json.loads(request.body)
        return 201, {}, self.fill(self.make("file", place), self.contents[place["version"]], source)

    def delete(self, request, id):
        self.item(id, request)
        need(not self.children(id), 400, "folder_not_empty")
        del self.items[id]
        return 204, {}, b""

    def describe(self, request, id):
        item, given = self.item(id), json.loads(request.body)
        if request.command == "POST":
            need("metadata" not in item, 409, "tuple_already_exists")
            item["metadata"] = {"global": {"properties": given}}
            return 201, {}, given
        need(request.headers["content-type"] == "application/json-patch+json", 415, "bad_request")
        properties = item["metadata"]["global"]["properties"]
        for step in given:
            if step["op"] == "add":
                properties[step["path"][1:]] = step["value"]
            else:
                need(properties.pop(step["path"][1:], None), 409, "failed_json_patch_application")
        return 200, {}, properties

    def upload(self, request, id):
        boundary = b"\r\n--" + request.headers.get_param("boundary").encode()
        _, attributes, file, end = (b"\r\n" + request.body).split(boundary)
        need(
            b'name="attributes"' in attributes and end == b"--\r\n",
            400,
            "metadata_after_file_contents",
        )
        attributes, content = (
            json.loads(attributes.partition(b"\r\n\r\n")[2]),
            file.partition(b"\r\n\r\n")[2],
        )
        need(request.headers["content-md5"] == hashlib.sha1(content).hexdigest(), 400, "bad_digest")
        item = self.item(id, request) if id else self.make("file", attributes)
        return 201, {}, {"entries": [self.fill(item, content, attributes)]}

    def begin(self, request, id):
        plan, session = json.loads(request.body), next(self.numbers)
        need(plan["file_size"] >= 20_000_000, 400, "file_size_too_small")
        if not id:
            self.check_name(plan["folder_id"], plan["file_name"])
        self.sessions[session] = id, plan, {}
        return 201, {}, {"id": session, "part_size": PART}

    def in_session(self, request, session):
        need(session in self.sessions, 404, "not_found")
        id, plan, parts = self.sessions[session]
        if request.command == "PUT":
            check_digest(request, request.body)
            offset = int(re.match(r"bytes (\d+)-", request.headers["content-range"])[1])
            need(offset not in parts, 416, "range_overlaps_existing_part")
            parts[offset] = request.body
            return 200, {}, {"part": {"offset": offset}}
        entries = [{"offset": offset} for offset in sorted(parts)]
        if request.command == "GET":
            return 200, {}, {"entries": entries[int(request.query["offset"]) :]}
        if request.command == "DELETE":
            del self.sessions[session]
            return 204, {}, b""
        given, content = json.loads(request.body), b"".join(parts[at] for at in sorted(parts))
        need(given["parts"] == entries and len(content) == plan["file_size"], 400, "parts_mismatch")
        check_digest(request, content)
        place = {"name": plan["file_name"], "parent": {"id": plan.get("folder_id")}}
        item = self.item(id, request) if id else self.make("file", place)
        del self.sessions[session]
        return 201, {}, {"entries": [self.fill(item, content, given["attributes"])]}
