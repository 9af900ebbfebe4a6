"""A scripted OpenAI-compatible server on loopback, and the events that it sends."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEMPLATE_TOKENS = 10


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def usage(completion_tokens, prompt_tokens=5, accepted=None):
    details = None if accepted is None else {"accepted_prediction_tokens": accepted}
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event({"choices": [], "usage": {**counts, "completion_tokens_details": details}})


def prompt_length(body):
    """The mock's tokenizer makes two tokens of each word."""
    if "prompt" in body:
        return len(body["prompt"])
    return TEMPLATE_TOKENS + 2 * sum(len(message["content"].split()) for message in body["messages"])


def answer(body, word="yes", accepted=None):
    count = body["max_tokens"]
    if "prompt" in body:
        ids = {"token_ids": [7]} if body.get("return_token_ids") else {}
        events = [event({"choices": [{"text": "", **ids}]})] * count
        events.append(event({"choices": [{"text": "", "finish_reason": "length"}]}))
    else:
        events = [delta(role="assistant"), *[delta(content=word)] * count, delta("length")]
    return [*events, usage(count, prompt_length(body), accepted), b"data: [DONE]\n\n"]


class MockServer(ThreadingHTTPServer):
    """`script` maps a request's body to a list of events, or to an HTTP status. A None among them cuts the stream."""

    request_queue_size = 256

    def __init__(self, script=answer, models=("mock",), api_key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.models, self.api_key = script, models, api_key
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self._admit("/v1/models"):
            self._send_json(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admit("/v1/chat/completions" if "messages" in body else "/v1/completions"):
            return
        self.server.bodies.append(body)
        events = self.server.script(body)
        if isinstance(events, int):
            self._send_json(events, {"error": {"message": "no [/room]\nleft"}})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for data in [*events, b""]:
            if data is None:
                return
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *_):
        pass

    def _admit(self, path):
        if self.path != path:
            self._send_json(404, {"error": "no such path"})
        elif self.server.api_key and self.headers["Authorization"] != f"Bearer {self.server.api_key}":
            self._send_json(401, {"error": "wrong key"})
        else:
            return True
        return False

    def _send_json(self, status, payload):
        data = json.dumps(payload).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
