"""`takeback policy`."""

import json

import jsonschema
import pytest
import yaml
from operators import EXAMPLES, command, when


def test_every_error_is_listed_with_its_line(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text(
        "version: '1'\ndefault: deny\ntools:\n  t:\n    limts: []\n    action: alow\n"
    )
    for words in [["policy", "check", policy], ["mcp", "--policy", policy]]:
        done = command(*words)
        assert done.returncode == 1
        assert done.stderr.splitlines()[1:] == [
            '  line 5: unknown key "limts" in a tool; did you mean "limits"?',
            '  line 6: unknown action "alow"; did you mean "allow"?',
        ]


@pytest.mark.parametrize(
    ("arguments", "status", "decision"),
    [
        ({"code": "1"}, 0, "Decision: allow"),
        (
            {"code": "1", "timeout": 601},
            3,
            "Policy denied: A cell may run for ten minutes at most.",
        ),
        ({"code": "!pip install x", "timeout": 5}, 3, "Decision: ask a person"),
    ],
)
def test_a_sample_call_is_decided(arguments, status, decision):
    sample = ["--tool", "execute_ipython_cell", "--args", json.dumps(arguments)]
    done = command("policy", "check", EXAMPLES / "supervised.yaml", *sample)
    assert done.returncode == status
    assert decision in done.stdout


@pytest.mark.parametrize("tool", ["read_file", "delete_file"])
@pytest.mark.parametrize(
    ("path", "status"), [("./private/a", 3), ("/app/b/../private/a", 3), ("b/private/a", 0)]
)
def test_a_sample_path_is_read_as_the_server_reads_it(tmp_path, tool, path, status):
    rule = {"deny_if": when("args.relpath", "regex", "^private/")}
    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"version": "1", "default": "allow", "tools": {tool: rule}}))
    sample = ["--tool", tool, "--args", json.dumps({"relpath": path})]
    assert command("policy", "check", policy, *sample).returncode == status


def test_the_schema_takes_the_examples_and_refuses_mistakes():
    validator = jsonschema.Draft7Validator(json.loads(command("policy", "schema").stdout))
    validator.check_schema(validator.schema)
    for example in EXAMPLES.iterdir():
        validator.validate(yaml.safe_load(example.read_text()))
    for tools in [{"t": {"limts": []}}, {"t": {"rules": []}, "u": {"limits": []}}]:
        assert not validator.is_valid({"version": "1", "default": "deny", "tools": tools})
    assert not validator.is_valid({"version": "1", "tools": {"t": {}}})
