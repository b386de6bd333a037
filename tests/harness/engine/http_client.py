"""Start `vllm serve` on loopback and ask it for completions."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from harness.engine.outcome import Completion
from harness.loopback import free_port

HOST = "127.0.0.1"
_SAMPLE = r"(?m)^(?:vllm|glm5_sm120):(\w+).* (\S+)$"


class Connection:
    """To a server that is up."""

    def __init__(self, model, port):
        self.model, self.port = model, port

    def complete(self, prompts, new_tokens, score_prompts):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda p: self._complete(p, new_tokens, score_prompts), prompts))

    def _complete(self, prompt, new_tokens, score_prompt):
        request = {
            "model": self.model,
            "prompt": prompt,
            "temperature": 0,
            "max_tokens": new_tokens,
            "ignore_eos": True,
            "logprobs": 0,
            "prompt_logprobs": 0 if score_prompt else None,
            "return_token_ids": True,
        }
        answer = json.loads(self._send("POST", "/v1/completions", json.dumps(request)))
        (choice,) = answer["choices"]
        scores = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True) if score_prompt else []
        return Completion(
            prompt=prompt,
            tokens=choice["token_ids"],
            log_probs=choice["logprobs"]["token_logprobs"],
            prompt_log_probs=[entry[str(token)]["logprob"] for entry, token in scores],
            cached_tokens=(answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0),
            text=choice["text"],
        )

    def chat(self, request):
        body = json.dumps({"model": self.model, "temperature": 0, **request})
        return json.loads(self._send("POST", "/v1/chat/completions", body))

    def metrics(self):
        """Each sample on /metrics by name, summed over its labels."""
        totals = defaultdict(float)
        for name, value in re.findall(_SAMPLE, self._send("GET", "/metrics")):
            totals[name] += float(value)
        return dict(totals)

    @contextlib.contextmanager
    def request(self, method, path, body=None, timeout=None):
        """Yields the response, unread. Leaving the block hangs up."""
        # Unlike urllib, never a proxy.
        connection = http.client.HTTPConnection(HOST, self.port, timeout=timeout)
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    text = response.read().decode()
                    raise OSError(f"{method} {path} answered {response.status}: {text}")
                yield response

    def _send(self, method, path, body=None):
        with self.request(method, path, body) as response:
            return response.read().decode()


class HttpClient(Connection):
    """The server lives until the runner ends this process's group."""

    def __init__(self, model, arguments):
        super().__init__(model, free_port())
        address = {"host": HOST, "port": self.port, "enable_prompt_tokens_details": True}
        self.process = server = serve(model, arguments | address)
        while not self._is_healthy():
            if server.poll() is not None:
                raise RuntimeError(f"vllm serve exited with status {server.returncode}")
            time.sleep(0.5)

    def _is_healthy(self):
        try:
            self._send("GET", "/health")
        except OSError:
            return False
        return True


def serve(model, arguments):
    command = ["serve", model, *_flags(arguments)]
    print("vllm", *command)
    return subprocess.Popen([sys.executable, "-m", "vllm.entrypoints.cli.main", *command])


def _flags(arguments):
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", value if isinstance(value, str) else json.dumps(value))
