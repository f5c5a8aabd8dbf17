"""Servers that come one after another, and share only a store of saved sessions."""

import os
import sys
from contextlib import ExitStack, closing, contextmanager

from conftest import BINARY

from bench.client import connect, stdio

# `scripts/test-resuming` names an environment that has every library.
OTHER_PYTHON = os.environ.get("TAKEBACK_PYTHON")


@contextmanager
def server(store, *flags, program=BINARY):
    """It saves only when it is asked to, and has a workspace of its own."""
    command = [program, "mcp", "--python", OTHER_PYTHON or sys.executable, *flags]
    command += ["--session-store", store, "--saved-sessions", 0]
    # A failure that passed through the client would come out in three exception groups.
    with closing(ExitStack()) as stack:
        yield stack.enter_context(connect(stdio(command)))
