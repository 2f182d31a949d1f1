"""A loopback proxy before the tests' S3 server, which resets, stalls and denies chosen calls.

    with FaultyS3() as storage:  # Needs the `s3` fixture, whose client stays direct.
        storage.reset("GET", "in/a.csv", after=100, times=1)
        storage.deny("LIST", "out/")
        ...
        storage.heal()

While it is open, AWS_ENDPOINT_URL_S3 names it. A fault applies to the calls of some methods (GET,
HEAD, PUT, POST, DELETE or LIST, with spaces between; all if empty) in whose "BUCKET/KEY" a regular
expression is found. A listing's key is its prefix. boto3 tries a call three times, with pauses,
unless AWS_MAX_ATTEMPTS says otherwise.
"""

import http.client
import os
import re
import socket
import struct
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_VARIABLE = "AWS_ENDPOINT_URL_S3"


@dataclass
class Call:
    method: str
    path: str
    headers: dict


@dataclass(eq=False)
class Fault:
    kind: str
    methods: str
    pattern: str
    times: int | None = None  # How many calls it spoils. None is all, until it is lifted.
    after: int | None = None  # If set, S3 gets the call, and this much of its reply's body passes.
    seconds: float = 60
    hits: int = 0
    lifted: threading.Event = field(default_factory=threading.Event)

    def lift(self):
        self.lifted.set()

    def applies_to(self, call):
        return (
            not self.lifted.is_set()
            and (self.times is None or self.hits < self.times)
            and (not self.methods or call.method in self.methods.split())
            and re.search(self.pattern, call.path)
        )


class FaultyS3:
    def __init__(self):
        self.calls, self._faults, self._lock = [], [], threading.Lock()
        self.upstream = os.environ[_VARIABLE]
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        os.environ[_VARIABLE] = self.url
        return self

    def __exit__(self, *_):
        os.environ[_VARIABLE] = self.upstream
        self.heal()
        self._server.shutdown()
        self._server.server_close()

    def reset(self, methods="", pattern="", *, after=None, times=None):
        """Breaks the connection. With `after=0`, a write takes effect and its reply is lost."""
        return self._add(Fault("reset", methods, pattern, times, after))

    def stall(self, methods="", pattern="", *, after=None, times=None, seconds=60):
        """Holds the call for `seconds`, or until the fault is lifted, and then goes on with it."""
        return self._add(Fault("stall", methods, pattern, times, after, seconds))

    def deny(self, methods="", pattern="", *, times=None):
        """Answers 403 AccessDenied."""
        return self._add(Fault("deny", methods, pattern, times))

    def fail(self, methods="", pattern="", *, times=None):
        """Answers 503 SlowDown."""
        return self._add(Fault("fail", methods, pattern, times))

    def heal(self):
        with self._lock:
            for fault in self._faults:
                fault.lift()
            self._faults.clear()

    def fault_for(self, call):
        with self._lock:
            self.calls.append(call)
            fault = next((each for each in self._faults if each.applies_to(call)), None)
            if fault:
                fault.hits += 1
            return fault

    def _add(self, fault):
        with self._lock:
            self._faults.append(fault)
        return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # The caller may have been killed.
            super().handle()

    def log_message(self, *_):
        pass

    def _serve(self):
        size = int(self.headers.get("content-length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            return self._reset()
        fault = self.server.proxy.fault_for(self._call())
        kind, after = (fault.kind, fault.after) if fault else (None, None)
        if kind in ("deny", "fail"):
            status, code = (403, "AccessDenied") if kind == "deny" else (503, "SlowDown")
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self._begin(status, [("content-length", str(len(content)))])
            return self.wfile.write(b"" if self.command == "HEAD" else content)
        if fault and after is None:
            if kind == "reset":
                return self._reset()
            fault.lifted.wait(fault.seconds)
        status, headers, content = self._forward(body)
        if kind == "reset" and not content:
            return self._reset()
        self._begin(status, headers)
        self.wfile.write(content[:after])
        if after is not None:
            if kind == "reset":
                return self._reset()
            fault.lifted.wait(fault.seconds)
            self.wfile.write(content[after:])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _call(self):
        url = urlsplit(self.path)
        query, path = parse_qs(url.query), unquote(url.path).lstrip("/")
        headers = {name.lower(): value for name, value in self.headers.items()}
        if "list-type" in query:
            return Call("LIST", f"{path.rstrip('/')}/{query.get('prefix', [''])[0]}", headers)
        return Call(self.command, path, headers)

    def _forward(self, body):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        upstream = urlsplit(self.server.proxy.upstream).netloc
        with closing(http.client.HTTPConnection(upstream, timeout=60)) as connection:
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            kept = [pair for pair in reply.getheaders() if pair[0].lower() != "connection"]
            return reply.status, kept, reply.read()

    def _begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _reset(self):
        """Closing with no time to linger sends RST."""
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
