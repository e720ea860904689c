"""A web server on loopback that misbehaves on request. Paths of two parts also make it a bucket, for reading."""

import copy
import hashlib
import http.client
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TIME = "Wed, 01 Jan 2025 00:00:00 GMT"


class Request(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.file, mock = unquote(urlsplit(self.path).path), self.server.mock
        with mock.lock:
            mock.seen.append(copy.copy(self))
            fault = mock.faults.pop(0) if mock.faults else mock.always
        fault(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def answer(self, status, body=b"", sent=None, **headers):
        """If `sent` is given, the connection is cut after so many bytes."""
        self.send_response_only(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[:sent])
        self.close_connection = sent is not None

    def serve(self, sent=None, fewer=0, shift=0, has_ranges=True, obeys_tags=True):
        if (data := self.server.mock.files.get(self.file)) is None:
            return self.answer(404)
        known = {"ETag": f'"{hashlib.sha1(data[:99] + data[-99:]).hexdigest()}"', "Last_Modified": TIME}
        if obeys_tags and self.headers.get("If-Match", known["ETag"]) != known["ETag"]:
            return self.answer(412)
        if not (has_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")))):
            return self.answer(200, data, sent, **known)
        start, stop = int(asked[1]) + shift, min(int(asked[2] or len(data)) + 1, len(data)) - fewer
        if start >= len(data):
            return self.answer(416)
        self.answer(206, data[start:stop], sent, Content_Range=f"bytes {start}-{stop - 1}/{len(data)}", **known)

    def forward(self, url, edit=lambda body: body):
        """The request is not rewritten, so its signature holds."""
        server = http.client.HTTPConnection(urlsplit(url).netloc)
        server.request(self.command, self.path, self.body, dict(self.headers))
        answer = server.getresponse()
        headers = {name: value for name, value in answer.getheaders() if name.lower() != "transfer-encoding"}
        body, length = edit(answer.read()), headers.pop("Content-Length", None)
        self.answer(answer.status, body, **headers, Content_Length=length or len(body))
        server.close()

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 512


class Mock:
    """Each request takes the next of `faults`, and then `always`."""

    def __init__(self, tls=None):
        self.files, self.faults, self.always, self.seen = {}, [], Request.serve, []
        self.lock, self.ended = threading.Lock(), threading.Event()
        self._server = Server(("127.0.0.1", 0), Request)
        self._server.mock = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stall(self, request):
        request.serve(sent=1000)
        self.ended.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.ended.set()
        self._server.shutdown()
        self._server.server_close()
