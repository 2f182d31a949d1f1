"""The HTTP listener at `context.rest_uri`, through which a script calls its own models."""

from __future__ import annotations

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

from .serving import Serving, error_body


class Listener:
    def __init__(self, serving: Serving) -> None:
        class Exchange(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def answer(self) -> None:
                if self.headers["transfer-encoding"]:
                    self.close_connection = True
                    status, reply = 411, error_body("Post the body whole, not as a generator.")
                else:
                    body = self.rfile.read(int(self.headers["content-length"] or 0))
                    path = unquote(urlsplit(self.path).path)
                    status, reply = serving.answer(self.command, path, body)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            do_GET = do_POST = answer

            def log_message(self, format: str, *args: Any) -> None:
                """Suppress the access log."""

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Exchange)
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
