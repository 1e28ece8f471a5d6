"""`kjit serve` in a process of its own."""

import http.client
import json
import re
import shutil
import subprocess
import sys
import time

import models

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Zürich"]},
        "rank": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "rank"],
    "additionalProperties": False,
}


def save_small_model(real_model, path):
    """Random weights, with SmolLM2's tokenizer."""
    models.save_random(
        "qwen3_5", path, vocab_size=49160, hidden_size=32, intermediate_size=32, eos_token_id=2
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model / name, path)
    return path


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def chain_of(count):
    links = {
        f"d{i}": {
            "type": "object",
            "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}},
            "required": ["a"],
            "additionalProperties": False,
        }
        for i in range(count)
    }
    return {"$defs": links | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def optional_properties(count):
    properties = {f"p{i}": {"type": "boolean"} for i in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


class Server:
    def __init__(self, folder, *flags, key=None, launcher=(sys.executable,), environment=None):
        import openai

        command = [
            *launcher,
            "-m",
            "kjit",
            "serve",
            str(folder),
            "--port=0",
            "--served-model-name=m",
            *flags,
        ]
        self.process = subprocess.Popen(
            command + ([f"--api-key={key}"] if key else []),
            stderr=subprocess.PIPE,
            text=True,
            env=environment,
        )
        self.log, self.launched = "", len(launcher) > 1
        while not (found := re.search(r"serving m on http://(\S+):(\d+)", self.log)):
            self.log += (line := self.process.stderr.readline())
            assert line, self.log
        self.host, self.port, self.key = found[1], int(found[2]), key or "none"
        self.client = openai.OpenAI(
            base_url=f"http://{self.host}:{self.port}/v1", api_key=self.key, max_retries=0
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate() if self.launched else self.process.kill()  # torchrun must end its ranks
        self.log += self.process.communicate()[1]
        assert self.launched or "Traceback" not in self.log, self.log  # torchrun ends with one

    def send(self, path, body=None, **headers):
        """Returns the connection, with its answer unread."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=600)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {self.key}"} | headers
        )
        return connection

    def ask(self, path, body=None, **headers):
        response = self.send(path, body, **headers).getresponse()
        return response.status, json.loads(response.read())

    def metric(self, name):
        text = self.send("/metrics").getresponse().read().decode()
        return float(re.search(f"^{re.escape(name)} (.*)", text, re.MULTILINE)[1])

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}"
            time.sleep(0.01)
