"""A package index on loopback, which also answers CodeArtifact's two calls."""

import base64
import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(folder, status=200, token=None):
    """Yields the index's address. `folder` holds simple/NAME/WHEEL."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            expected = token and f"Basic {base64.b64encode(f'aws:{token}'.encode()).decode()}"
            if status != 200 or self.headers["Authorization"] != expected:
                return self.send_error(status if status != 200 else 401)
            return super().send_head()

        def do_GET(self):
            return self.do_POST() if self.path.startswith("/v1/") else super().do_GET()

        def do_POST(self):
            body = json.dumps({"authorizationToken": token, "repositoryEndpoint": f"{url}/"})
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{url}/simple"
        finally:
            server.shutdown()
