"""An HTTP server of shards on loopback, which can be told to fail."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.commands import PATIENCE_S


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder`. `server.failures[name]` lists how its next requests fail."""

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        name = path.removeprefix("/my%20set/")
        server.requests.append(name)
        failure = server.failures[name].pop(0) if server.failures.get(name) else None
        if (self.headers["Authorization"], query) != server.secrets:
            return self.send_error(403)
        if failure == "busy" or not (server.folder / name).is_file():
            return self.send_error(503 if failure else 404)
        if failure == "silent":
            return self.rfile.read()  # Until the client hangs up.
        if failure == "meet":
            server.meeting.wait(PATIENCE_S)
        body = (server.folder / name).read_bytes()
        changed = {"short": body[:-1024], "altered": body[:-1] + b"x", "long": body + b"x"}
        body = changed.get(failure, body)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if failure == "dropped" else body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_shards(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.folder, http.requests, http.failures, http.secrets = folder, [], {}, (None, "")
        http.url = f"http://127.0.0.1:{http.server_port}/my set"
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        try:
            yield http
        finally:
            http.shutdown()


def fetched(server):
    """The shards that were asked for since the last call."""
    requests, server.requests = server.requests, []
    return sorted(name for name in requests if name != "manifest.json")
