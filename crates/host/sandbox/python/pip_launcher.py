#!/usr/bin/env python3
"""The sandbox's `pip` command, which installs into the sandbox's own layer."""

import runpy

runpy.run_module("pip", run_name="__main__", alter_sys=True)
