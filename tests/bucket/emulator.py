"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, in memory, with faults on request."""

import base64
import collections
import email
import hashlib
import http.server
import itertools
import json
import random
import re
import threading
import time
import urllib.parse


class Refusal(Exception):
    pass


class Emulator(http.server.ThreadingHTTPServer):
    """`fault_rate` of the requests get a 429, a 503 or a slow reply. `watch(method, name)` hears of each request."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads, self.generations = {}, {}, itertools.count(1000)
        self.lock, self.random, self.faults = threading.Lock(), random.Random(0), collections.Counter()
        self.fault_rate, self.watch = 0, lambda method, name: None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def environment(self):
        """Every client gets no credentials or a made-up token, so none looks for any."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That is gRPC, which is not emulated.
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
        } | dict.fromkeys(
            ["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], self.url.removeprefix("http://")
        )

    def handle_error(self, request, address):
        """A client that is killed drops its connections."""

    def put(self, name, content):
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        facts = {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "md5Hash": digest,
        }
        facts |= {"generation": str(next(self.generations)), "metageneration": "1"}
        self.objects[name] = content, facts | dict.fromkeys(["updated", "timeCreated"], "2020-01-01T00:00:00.000Z")
        return self.objects[name][1]

    def listing(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                if query.get("delimiter") and "/" in name[len(prefix) :]:
                    prefixes.add(name[: name.index("/", len(prefix)) + 1])
                else:
                    items.append(self.objects[name][1])
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def require(self, name, query):
        generation = self.objects[name][1]["generation"] if name in self.objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            raise Refusal(412)
        if query.get("generation", generation) != generation:
            raise Refusal(404)
        if query.get("ifGenerationNotMatch") == generation:
            raise Refusal(304)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def upload(self, query, body):
        server, kind = self.server, query.get("uploadType")
        if kind == "resumable" and "upload_id" not in query:
            number = str(next(server.generations))
            server.uploads[number] = query | {"name": json.loads(body)["name"]}, bytearray()
            return 200, {}, {"Location": f"{server.url}/upload/storage/v1/b/bucket/o?upload_id={number}"}
        if "upload_id" in query:
            query, content = server.uploads[query["upload_id"]]
            start, total = re.fullmatch(r"bytes (\d*).*/(.+)", self.headers["Content-Range"]).groups()
            content[int(start or len(content)) :] = body
            if total == "*" or len(content) < int(total):
                return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
            body = bytes(content)
        elif kind == "multipart":
            boundary = (
                email.message_from_string(f"Content-Type: {self.headers['Content-Type']}").get_boundary().encode()
            )
            facts, body = (
                re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in body.split(b"\n--" + boundary)[-3:-1]
            )
            query = query | {"name": json.loads(facts)["name"]}
        server.require(query["name"], query)
        return 200, server.put(query["name"], body), {}

    def answer(self, path, query, body):
        server = self.server
        if path.startswith("/upload/"):
            return self.upload(query, body)
        found = re.fullmatch(r"(?:/download)?/storage/v1/b/bucket/?(o)?/?([^/]*)(?:/(\w+)/(?:b/bucket/)?o/(.+))?", path)
        if not found:
            raise Refusal(404)
        if not found[2]:
            return 200, server.listing(query) if found[1] else {"kind": "storage#bucket", "name": "bucket"}, {}
        if (name := urllib.parse.unquote(found[2])) not in server.objects:
            raise Refusal(404)
        server.require(name, query)
        content, facts = server.objects[name]
        if self.command == "DELETE" or found[3] == "moveTo":
            del server.objects[name]
        if found[3]:
            facts = server.put(urllib.parse.unquote(found[4]), content)
            return 200, facts if found[3] == "moveTo" else {"done": True, "resource": facts}, {}
        if self.command == "DELETE" or query.get("alt") != "media":
            return (204, b"", {}) if self.command == "DELETE" else (200, facts, {})
        headers = {"x-goog-generation": facts["generation"], "x-goog-metageneration": "1"}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start = int(span[1]) if span[1] else max(0, len(content) - int(span[2]))
        if not (part := content[start : int(span[2]) + 1 if span[1] and span[2] else None]):
            raise Refusal(416)
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}

    def serve(self):
        server, url, length = self.server, urllib.parse.urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:  # The client died in the middle of it.
            self.close_connection = True
            return
        server.watch(self.command, urllib.parse.unquote(self.path))
        fault = server.random.choice([429, 503, "slow"]) if server.random.random() < server.fault_rate else None
        server.faults[fault] += 1
        time.sleep(server.random.uniform(0.5, 3) if fault == "slow" else 0)
        try:
            if fault in (429, 503):
                raise Refusal(fault)
            with server.lock:
                status, content, headers = self.answer(url.path, dict(urllib.parse.parse_qsl(url.query)), body)
        except Refusal as refusal:
            (status,), headers = refusal.args, {}
            content = b"" if status == 304 else {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        headers |= {"Content-Type": "application/json" if isinstance(content, dict) else "application/octet-stream"}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve
