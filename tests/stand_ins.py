"""Servers on loopback that stand in for a hosted API and for llama-server. They need no model."""

import contextlib
import json
import random
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    """An answer that is no plain success. `cut` leaves out so many bytes at its end, and hangs up."""

    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: int = 0


def failure(status, message="Try again.", after_ms=1):
    return Raw({"error": {"message": message}}, status, {"retry-after-ms": str(after_ms)})


def completion(content="Hi.", reason="stop", tokens=3, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": tokens}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        answer = self.server.answer(self.path.partition("?")[0], json.loads(data) if data else None)
        answer = answer if isinstance(answer, Raw) else Raw(answer)
        is_text = isinstance(answer.body, str)
        body = (answer.body if is_text else json.dumps(answer.body)).encode()
        headers = {"content-type": "text/html" if is_text else "application/json", "content-length": len(body)}
        self.send_response(answer.status)
        for name, value in (headers | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) - answer.cut])
        self.close_connection = bool(answer.cut)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    """`reply` turns a request's body into a text, a completion or a `Raw`. Use it in a `with` block."""

    request_queue_size = 256

    def __init__(self, reply=lambda body: "Hi.", models=("model",), port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.reply = reply
        self.models = [{"id": model} if isinstance(model, str) else model for model in models]
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/v1"
        #: Of every request, and of those for a text.
        self.headers, self.bodies = [], []
        self._connections = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def verify_request(self, request, _):
        self._connections.append(request)
        return True

    def handle_error(self, *_):
        """A client may hang up."""

    def answer(self, route, body):
        if route == "/v1/models":
            return {"data": self.models}
        if not route.endswith("/completions"):
            return Raw({"error": {"message": "No such route."}}, 404)
        self.bodies.append(body)
        reply = self.reply(body)
        return completion(reply) if isinstance(reply, str) else reply


class LlamaStandIn(StandIn):
    """llama-server's own routes, for a chain of tests/toys.py. It has no chat template, so prompts are raw."""

    def __init__(self, chain, slots=4, keeps_caches=True):
        network, self._tokenizer = chain
        self._logprobs = network.table.weight.double().log_softmax(1).tolist()
        self._stop_ids = network.config.eos_token_id
        self._pieces = [self._tokenizer.decode([token]) for token in range(len(self._logprobs))]
        self._slots, self._keeps_caches = slots, keeps_caches
        super().__init__(models=[{"id": "chain", "owned_by": "llamacpp", "meta": {"n_vocab": len(self._pieces)}}])

    def answer(self, route, body):
        if route == "/props":
            template = "".join(self._pieces[token] for token in self._stop_ids)
            about = {"total_slots": self._slots, "eos_token": "</s>", "chat_template": template}
            return about | {"default_generation_settings": {"n_ctx": 64}}
        if route == "/tokenize" and body.get("with_pieces"):
            return {"tokens": [{"id": token, "piece": self._pieces[token]} for token in body["content"]]}
        if route == "/tokenize":
            return {"tokens": self._tokenizer.encode(body["content"])}
        if route == "/completion":
            self.bodies.append(body)
            return self._step(body)
        return super().answer(route, body)

    def _step(self, body):
        logprobs = self._logprobs[body["prompt"][-1]]

        def entry(token):
            piece = b"" if token in self._stop_ids else self._pieces[token].encode()
            return {"id": token, "logprob": logprobs[token], "bytes": list(piece)}

        likeliest = sorted(range(len(logprobs)), key=lambda token: -logprobs[token])[: body["n_probs"]]
        picked = entry(body["logit_bias"][0][0]) | {"top_logprobs": list(map(entry, likeliest))}
        banned = [{"token": token, "bias": None} for token in self._stop_ids if body["ignore_eos"]]
        timings = {"prompt_n": 1 if self._keeps_caches else len(body["prompt"])}
        return {"completion_probabilities": [picked], "generation_settings": {"logit_bias": banned}, "timings": timings}


def serve_echoes(port, seconds, fails):
    """For the benchmark. Each reply says its prompt again after so many seconds, and a share of them fails."""

    def reply(body):
        time.sleep(seconds)
        return failure(random.choice([429, 500, 503])) if random.random() < fails else body["messages"][-1]["content"]

    StandIn(reply, port=port).serve_forever()


if __name__ == "__main__":
    serve_echoes(int(sys.argv[1]), *map(float, sys.argv[2:]))
