"""A mock of Google Cloud Storage: the XML API, and the JSON API's listing."""

import hashlib
import hmac
import itertools
import json
import re
from urllib.parse import quote, unquote

from support.stores.web import RsaKey, Web, need

BUCKET, ACCESS_ID, SECRET, TOKEN = "files", "GOOGdummykey", "dummysecret", "dummysecret-token"
EMAIL = "tests@dummy.test"
TIME, HTTP_TIME = "2024-05-06T07:08:09.123Z", "Mon, 06 May 2024 07:08:09 GMT"
SIGNATURE = re.compile(
    rf"GOOG4-HMAC-SHA256 Credential={ACCESS_ID}/(\d+/[\w-]+/storage/goog4_request), "
    r"SignedHeaders=(\S+), Signature=(\w+)"
)


class Store(Web):
    def __init__(self, _folder):
        self.objects, self.generations, self.key = {}, itertools.count(10**15), RsaKey()
        super().__init__()

    def sources(self, url):
        place = {"kind": "gcs", "bucket": BUCKET, "endpoint_url": url}
        account = {"client_email": EMAIL, "private_key_id": "k1", "private_key": self.key.pem}
        return {
            "keys": {**place, "access_id": ACCESS_ID, "secret_access_key": SECRET},
            "account": {**place, "service_account_credentials": json.dumps(account)},
            "token": {**place, "access_token": TOKEN},
        }

    def error(self, _status, name):
        return f"<Error><Code>{name}</Code><Message>{ACCESS_ID} {SECRET}</Message></Error>"

    def check_signature(self, request):
        found = SIGNATURE.fullmatch(request.headers.get("authorization", ""))
        need(found, 403, "AccessDenied")
        scope, names, signature = found.groups()
        own = {name.lower() for name in request.headers if name.lower().startswith("x-goog-")}
        need(own | {"host"} <= set(names.split(";")), 400, "MalformedSecurityHeader")
        payload = request.headers["x-goog-content-sha256"]
        need(
            payload in ("UNSIGNED-PAYLOAD", hashlib.sha256(request.body).hexdigest()),
            400,
            "BadDigest",
        )
        query = "&".join(f"{k}={quote(v, safe='')}" for k, v in sorted(request.query.items()))
        headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
        canonical = [request.command, quote(request.place), query, headers, names, payload]
        digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
        text = f"GOOG4-HMAC-SHA256\n{request.headers['x-goog-date']}\n{scope}\n{digest}"
        key = f"GOOG4{SECRET}".encode()
        for step in [*scope.split("/"), text]:
            key = hmac.digest(key, step.encode(), "sha256")
        need(key.hex() == signature, 403, "SignatureDoesNotMatch")

    def answer(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        need(not any(name.startswith("x-amz-") for name in headers), 400, "ExcessHeaderValues")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme == "Bearer":
            is_known = token == TOKEN or self.key.claims(token, "k1").get("iss") == EMAIL
            need(is_known, 401, "AuthenticationRequired")
        else:
            self.check_signature(request)
        if request.place.startswith("/storage/v1/"):
            need(scheme == "Bearer", 401, "required")
            need(request.place == f"/storage/v1/b/{BUCKET}/o", 404, "notFound")
            return 200, {}, self.json_listing(request.query)
        bucket, _, key = request.place[1:].partition("/")
        need(bucket == BUCKET, 404, "NoSuchBucket")
        if not key:
            need(
                request.command == "GET" and request.query["list-type"] == "2",
                400,
                "InvalidArgument",
            )
            return 200, {}, self.xml_listing(request.query)
        need(not request.query, 400, "NotImplemented")
        return self.on_object(request, headers, key)

    def on_object(self, request, headers, key):
        need(request.command == "PUT" or key in self.objects, 404, "NoSuchKey")
        own, content = self.objects.get(key, ({"x-goog-generation": "0"}, b""))
        generation = own["x-goog-generation"]
        need(
            headers.get("x-goog-if-generation-match", generation) == generation,
            412,
            "PreconditionFailed",
        )
        if request.command == "HEAD":
            return 200, own, content
        if request.command == "GET":
            return request.ranged(own, content)
        if request.command == "DELETE":
            del self.objects[key]
            return 204, {}, b""
        need("content-length" in headers, 411, "MissingContentLength")
        content = request.body
        if "x-goog-copy-source" in headers:
            source = unquote(headers["x-goog-copy-source"]).removeprefix(f"/{BUCKET}/")
            need(source in self.objects, 404, "NoSuchKey")
            own, content = self.objects[source]
            wanted = headers["x-goog-copy-source-if-generation-match"]
            need(wanted == own["x-goog-generation"], 412, "PreconditionFailed")
            need(headers["x-goog-metadata-directive"] == "REPLACE", 400, "InvalidArgument")
        own = {k: v for k, v in headers.items() if k.startswith(("x-goog-meta-", "content-type"))}
        own |= {"x-goog-generation": str(next(self.generations)), "last-modified": HTTP_TIME}
        self.objects[key] = own, content
        return 200, {"x-goog-generation": own["x-goog-generation"]}, b""

    def page(self, prefix, after, size):
        """Its objects, its folders, and the next page's token."""
        below = (key[len(prefix) :] for key in self.objects if key.startswith(prefix))
        names = {prefix + "".join(rest.partition("/")[:2]) for rest in below}
        names = sorted(name for name in names if name > bytes.fromhex(after).decode())
        page = names[: int(size)]
        folders = [name for name in page if name.endswith("/") and name != prefix]
        objects = [(name, *self.objects[name]) for name in page if name not in folders]
        return objects, folders, page[-1].encode().hex() if len(names) > len(page) else None

    def xml_listing(self, query):
        after = query.get("continuation-token", "")
        objects, folders, token = self.page(query["prefix"], after, query["max-keys"])
        parts = [
            f"<EncodingType>url</EncodingType><IsTruncated>{json.dumps(bool(token))}</IsTruncated>"
        ]
        parts += [f"<NextContinuationToken>{token}</NextContinuationToken>"] * bool(token)
        parts += [
            f"<Contents><Key>{quote(key)}</Key><Generation>{own['x-goog-generation']}</Generation>"
            f"<LastModified>{TIME}</LastModified><Size>{len(content)}</Size></Contents>"
            for key, own, content in objects
        ]
        parts += [
            f"<CommonPrefixes><Prefix>{quote(key)}</Prefix></CommonPrefixes>" for key in folders
        ]
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"

    def json_listing(self, query):
        objects, folders, token = self.page(
            query["prefix"], query.get("pageToken", ""), query["maxResults"]
        )
        items = [
            {
                "name": key,
                "size": str(len(content)),
                "generation": own["x-goog-generation"],
                "timeCreated": TIME,
                "metadata": {
                    k.removeprefix("x-goog-meta-"): v for k, v in own.items() if "-meta-" in k
                },
            }
            for key, own, content in objects
        ]
        listing = {
            "kind": "storage#objects",
            "items": items,
            "prefixes": folders,
            "nextPageToken": token,
        }
        return {name: value for name, value in listing.items() if value}
