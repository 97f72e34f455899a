"""A loopback Hub for the inspect benchmark: it adds latency, redirects large files, and records every request."""

import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


@dataclass
class Request:
    arrived: float
    answered: float
    sent: int = 0  # Bytes handed to the socket, which the client may never take.


def round_trips(requests: list[Request]) -> int:
    """The longest chain of requests in which each arrived after the one before it was answered."""
    trips, free = 0, 0.0
    for request in sorted(requests, key=lambda request: request.answered):
        if request.arrived >= free:
            trips, free = trips + 1, request.answered
    return trips


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, hub: "Hub") -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Hub:
    """Serves the folder `root/NAME` as the repository `bench/NAME`, with weights on a second port as on a CDN."""

    def __init__(self, root: Path, latency: float) -> None:
        self.root, self.latency = root, latency
        self.requests: list[Request] = []
        self.front, self.cdn = Server(self), Server(self)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *args: object) -> None:
        pass

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            pass  # A client hangs up once it has a whole header.

    def reply(self, status: int, headers: dict[str, str], length: int = 0) -> None:
        self.send_response(status)
        for name, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self) -> None:
        hub, arrived = self.server.hub, time.monotonic()
        time.sleep(hub.latency)
        request = Request(arrived, time.monotonic())
        hub.requests.append(request)
        path = unquote(urlsplit(self.path).path)
        if listing := re.fullmatch(r"/api/models/bench/([\w-]+)/revision/\w+", path):
            files = [{"rfilename": f.name, "size": f.stat().st_size} for f in (hub.root / listing[1]).iterdir()]
            body = json.dumps({"sha": COMMIT, "siblings": files}).encode()
            self.reply(200, {}, len(body))
            request.sent = self.wfile.write(body)
            return
        match = re.fullmatch(r"/bench/([\w-]+)/resolve/\w+/([\w.-]+)", path)
        if not match or not (file := hub.root / match[1] / match[2]).is_file():
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
            return
        etag = f'"{hashlib.sha256(path.encode()).hexdigest()}"'
        if self.server is hub.front and file.suffix != ".json":
            size = str(file.stat().st_size)
            self.reply(302, {"Location": hub.cdn.url + path, "X-Linked-Etag": etag, "X-Linked-Size": size})
        else:
            self.send_file(file, etag, request)

    do_HEAD = do_GET

    def send_file(self, file: Path, etag: str, request: Request) -> None:
        size = file.stat().st_size
        begin, end, headers = 0, size, {"ETag": etag}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            begin, end = int(asked[1]), min(size, int(asked[2] or size) + 1)
            headers["Content-Range"] = f"bytes {begin}-{end - 1}/{size}"
        self.reply(206 if asked else 200, headers, end - begin)
        with file.open("rb") as source:
            source.seek(begin)
            while self.command == "GET" and source.tell() < end:
                request.sent += self.wfile.write(source.read(min(65536, end - source.tell())))
