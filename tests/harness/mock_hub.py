"""A stand-in for the Hugging Face hub on loopback, which serves one folder as owner/model."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote

NAME = "owner/model"
GGUF_NAME = f"{NAME}-GGUF"  # the same folder, as publishers name theirs
_NAMES = f"(?:{NAME}|{GGUF_NAME})"
COMMIT = "c0ffee".ljust(40, "0")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append(path)
        revision = f"(?:{hub.branch}|{COMMIT})"
        files = {str(f.relative_to(hub.folder)): f for f in hub.folder.rglob("*") if f.is_file()}
        file = re.fullmatch(f"/{_NAMES}/resolve/{revision}/(.+)", path)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._answer(401, b"{}")
        elif re.fullmatch(f"/api/models/{_NAMES}(/revision/{revision})?", path):
            siblings = [{"rfilename": name} for name in files]
            self._answer(
                200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
            )
        elif re.fullmatch(f"/api/models/{_NAMES}/tree/{revision}/?", path):
            tree = [
                {"type": "file", "oid": "0", "path": name, "size": each.stat().st_size}
                for name, each in files.items()
            ]
            self._answer(200, json.dumps(tree).encode())
        elif file and file[1] in files:
            self._send_file(file[1], files[file[1]].read_bytes())
        else:
            self._answer(404, b"{}")

    do_HEAD = do_GET

    def _send_file(self, name, body):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if self.headers["Range"] and self.server.serves_ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.server.sent.append(len(body[first : last + 1]))
            self._answer(206, body[first : last + 1], headers)
            return
        if self.command == "GET":
            self.server.downloads.append(name)
        self._answer(200, body, headers)

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # we hang up on a file that we did not want
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder, cache, monkeypatch):
    """Points this process's huggingface_hub at the stand-in, and at an empty cache.

    The server records `requests`, whole `downloads`, and the lengths of the ranges it `sent`.
    Its `branch`, `token` and `serves_ranges` may be changed.
    """
    from huggingface_hub import constants

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.branch, hub.token, hub.serves_ranges = folder, "main", None, True
        hub.requests, hub.downloads, hub.sent = [], [], []
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        # huggingface_hub reads HF_ENDPOINT and the others once, as it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
