"""An OpenAI-compatible server with known behaviour.

Usage: fake_server.py PORT GPU LOG ANSWER LOADING_SECONDS

It appends "PID GPU" to LOG. A request's max_tokens chooses its fate: 13 gets status 500, 14 is cut
off after a token, 15 gets an error event, and 99 never ends.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

port, gpu, log, answer, loading = sys.argv[1:]


def note(line: str) -> None:
    with open(log, "a", encoding="utf-8") as file:
        file.write(line + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def event(self, data: object) -> None:
        self.wfile.write(f"data: {json.dumps(data)}\r\n\r\n".encode())

    def do_POST(self) -> None:
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        self.send_response(500 if count == 13 else 200)
        self.end_headers()
        if count == 99:
            note("stuck")
            time.sleep(600)
        for _ in range(1 if count in (14, 15) else count):
            self.event({"choices": [{"text": answer, "finish_reason": None}]})
        if count == 15:
            self.event({"error": {"message": "out of memory"}})
        if count != 14:
            self.wfile.write(b"data: [DONE]\n\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 128


note(f"{os.getpid()} {gpu}")
if os.environ.get("MEDUSA_PRESPAWNED") and answer != "impatient":
    print("waiting to start", flush=True)
    sys.stdin.readline()
    note("released")
time.sleep(float(loading))
Server(("127.0.0.1", int(port)), Handler).serve_forever()
