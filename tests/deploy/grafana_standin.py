"""Grafana's folder, dashboard and annotation endpoints on loopback, as its HTTP API's docs describe them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "glsa_not_a_real_token"


class Grafana(ThreadingHTTPServer):
    """It is served under a sub-path. `faults` has a status and a body by request, each used once."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/grafana"
        self.folders, self.dashboards, self.annotations, self.faults = [], {}, [], {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request, body):
        match request:
            case "GET /grafana/api/folders":
                return 200, self.folders
            case "POST /grafana/api/folders":
                if body["title"].lower() in [folder["title"].lower() for folder in self.folders]:
                    return 409, {"message": "a folder with the same name already exists"}
                self.folders.append({"uid": f"f{len(self.folders)}", "title": body["title"]})
                return 200, self.folders[-1]
            case "POST /grafana/api/dashboards/db":
                return self._save(body["dashboard"], body.get("folderUid"), body.get("overwrite"))
            case "POST /grafana/api/annotations" if body.get("text"):
                self.annotations.append(body)
                return 200, {"message": "Annotation added", "id": len(self.annotations)}
        return 404, {"message": "Not found"}

    def _save(self, dashboard, folder, overwrite):
        uid = dashboard["uid"]
        if dashboard.get("id") or len(uid) > 40 or folder not in [None, *(it["uid"] for it in self.folders)]:
            return 400, {"message": "bad request data"}
        if uid in self.dashboards and not overwrite:
            return 412, {
                "message": "The dashboard has been changed by someone else",
                "status": "version-mismatch",
            }
        self.dashboards[uid] = folder, dashboard
        return 200, {"uid": uid, "url": f"/grafana/d/{uid}/slug", "status": "success"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        request = f"{self.command} {self.path}"
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, answer = 401, {"message": "Invalid API key"}
        else:
            status, answer = self.server.faults.pop(request, None) or self.server.answer(request, body)
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(answer, str) else "application/json")
        self.send_header("Location", "/login")
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
