# Sets `attached` to the pid of each server's `takeback attach`.
FIND_ATTACHED = r"""
import os, pathlib
commands = pathlib.Path("/proc").glob("[0-9]*/cmdline")
attached = [int(c.parent.name) for c in commands if c.read_text().endswith("\0attach\0")]
"""

# Runs until it is cancelled, and leaves /tmp/began to show that it has started.
ENDLESS = "x = 'half done'; open('/tmp/began', 'w').close(); __import__('time').sleep(500)"

# How many servers are attached, as one expression.
ATTACHED = f"exec({FIND_ATTACHED!r}, found := {{}}) or len(found['attached'])"
