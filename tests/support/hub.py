"""A hub of the test's own, whose repositories are folders."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_INFO = re.compile(r"/api/models/(?P<id>\w+/\w+)(?:/revision/(?P<revision>.+)|(?P<discussions>/discussions))?")
_FILE = re.compile(r"/(?P<id>\w+/\w+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.architectures, self.fetched, self.down, self.asked = {}, {}, [], False, 0
        self.flowing = threading.Event()  # without which safetensors do not come
        self.flowing.set()
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}

    def push(self, id, folder, branch="main"):
        """Returns its commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.revisions |= dict.fromkeys([(id, branch), (id, commit)], (commit, folder))
        return commit

    def discussions(self, id):
        numbers = [int(name[8:]) for own, name in self.revisions if own == id and name.startswith("refs/pr/")]
        facts = {"title": "Adding `safetensors` variant", "author": {"name": "SFconvertbot"}, "status": "open"}
        facts |= {"repo": {"name": id, "type": "model"}, "isPullRequest": True, "createdAt": "2024-01-01T00:00:00.000Z"}
        return {"count": len(numbers), "start": 0, "discussions": [facts | {"num": number} for number in numbers]}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.asked += 1
        asked = (_INFO.fullmatch(path) or _FILE.fullmatch(path) or re.match("", "")).groupdict()
        commit, folder = hub.revisions.get((id := asked.get("id"), asked.get("revision") or "main"), (None, None))
        files = {str(x.relative_to(folder)): x for x in folder.rglob("*") if x.is_file()} if folder else {}
        if hub.down or not folder or ("name" in asked and asked["name"] not in files):
            self.send_response(404)
            if not folder and (id, "main") in hub.revisions:
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.send_header("Content-Length", 0)
            self.end_headers()
            return None, b""
        info = {"id": id, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        info = hub.discussions(id) if asked.get("discussions") else info | {"gguf": hub.architectures.get(id)}
        body = files[asked["name"]].read_bytes() if "name" in asked else json.dumps(info).encode()
        self.send_response(200)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        return asked.get("name"), body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.fetched += [name] if name else []
        if name == "model.safetensors":
            self.server.flowing.wait()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_hub(home):
    with Hub(home) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        yield hub
        hub.flowing.set()
        hub.shutdown()
