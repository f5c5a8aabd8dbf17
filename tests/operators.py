"""The people around a policy, for the tests of the built-in one and of the proxy."""

import json
import subprocess

from conftest import BINARY
from mcp.types import ElicitResult

from bench.client import ROOT

EXAMPLES = ROOT / "examples/policies"
MODES = ["legacy", "auto"]
YES, NO = {"approve": True}, {"approve": False}


class Operator:
    """Someone with a policy file, a state folder and an audit log."""

    def __init__(self, folder):
        self.policy = folder / "policy.json"
        self.state = folder / "state"
        self.audit = folder / "audit.jsonl"
        self.flags = ["--policy", self.policy, "--state-dir", self.state, "--audit-log", self.audit]
        self.write()

    def write(self, default="allow", **keys):
        self.policy.write_text(json.dumps({"version": "1", "default": default, **keys}))

    def use_example(self, name):
        self.policy.write_bytes((EXAMPLES / name).read_bytes())

    def approvals(self, *words):
        return command("approvals", *words, "--state-dir", self.state)

    def log(self, *keys):
        entries = map(json.loads, self.audit.read_text().splitlines())
        return [tuple(entry.get(key) for key in keys) for entry in entries]


class Person:
    """An elicitation callback that gives the answers in turn, and keeps the questions."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.questions = []

    async def __call__(self, context, params):
        self.questions.append(params.message)
        answer = self.answers.pop(0)
        if isinstance(answer, dict):
            return ElicitResult(action="accept", content=answer)
        return ElicitResult(action=answer)


def command(*words, input=""):
    return subprocess.run([BINARY, *words], input=input, capture_output=True, text=True)


def is_denied(reply):
    return reply.is_error and reply.text.startswith("Policy denied: ")


def when(path, op, value):
    return [{"conditions": [{"path": path, "op": op, "value": value}]}]
