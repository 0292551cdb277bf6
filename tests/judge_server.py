"""An OpenAI-compatible judge of our own. This needs no torch."""

import json
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lora_grpo import event_loop
from lora_grpo.records import Prompt, Reply
from options import Options
from rewards import Rewards

KEY = "sk-9f8e7d6c5b4a"
QUESTION = [{"role": "user", "content": "Say something."}]


def by_length(case):
    """In another order than the replies were shown in."""
    return {reply["id"]: len(reply["text"]) % 11 for reply in reversed(case["replies"])}


class Handler(BaseHTTPRequestHandler):
    """It judges by length, unless `server.faults` has a status and a body, an answer, or a function for the call."""

    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not body["messages"]:
            return self.send(self.server.key_status, "{}")
        self.server.calls.append(body | {"key": self.headers["authorization"]})
        case = json.loads(body["messages"][1]["content"])
        answer = self.server.faults.pop(0) if self.server.faults else by_length
        answer = answer(case) if callable(answer) else answer
        if isinstance(answer, tuple):
            return self.send(*answer)
        message = {
            "content": f"Well {{then}}:\n```json\n{json.dumps(answer)}\n```" if isinstance(answer, dict) else answer
        }
        usage = {"prompt_tokens": 100, "completion_tokens": 7}
        self.send(200, json.dumps({"choices": [{"message": message}], "usage": usage}))

    def send(self, status, text):
        self.server.headers.append(str(self.headers))
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.faults, server.models, server.headers, server.key_status = [], [], ["wise"], [], 400
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}/v1", lambda *args: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def scored(texts, opening="", is_agents_question=False, **flags):
    """A group's replies, and what the judge has cost."""
    opts, group = Options.given(**flags), [Reply([1], [0.0], True, text) for text in texts]
    with closing(Rewards(opts.rewards, opts)) as rewards:
        rewards.load_weights("float32")
        prompt = Prompt(0, "row 1", opening, [], [], [], "", {}, QUESTION)
        if is_agents_question:  # the row asks nothing
            for reply in group:
                reply.prompt = prompt
            prompt = replace(prompt, messages=[{"role": "user", "content": ""}])
        event_loop.run(rewards.score_group(prompt, group, rewards.weights))
        return group, rewards.spent()


def judged(server, texts=("a", "bb", "ccc"), **flags):
    return scored(texts, rewards=["judge"], judge_url=server.url, **flags)


def check_one_group():
    with serving() as server:
        assert [reply.rewards for reply in judged(server)[0]] == [{"judge": score} for score in (0.1, 0.2, 0.3)]
        assert "secret" not in "".join(server.headers)
