"""The kernel's life: start, then obey one command after another."""

import gc
import importlib
import os
import sys
from typing import Any

from . import errors, process, recovery, snapshot, toolsets
from .background import Background
from .link import Link, Message, require_json
from .shell import Shell
from .variables import names

_getpid = os.getpid


def main(control: int, preload: list[str]) -> None:
    link = Link(control)
    link.take_over_standard_streams()
    process.prepare(link.control.fileno())
    kernel = Kernel(link)
    sys.path.insert(0, "")
    failures = _preload(link, preload)
    kernel.shell.note_start()
    # The collector writes to every object that it visits, which would copy their pages.
    gc.freeze()
    gc.enable()
    link.send({"event": "ready", "python": sys.version.split()[0], "failed_preloads": failures})
    kernel.serve()


class Kernel:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.background = Background(link.control.fileno())
        self.shell = Shell.start(link, self.background)
        self.pid = _getpid()
        self.has_rehearsed = False
        recovery.watch_children()

    def serve(self) -> None:
        while True:
            self.background.run_until_command()
            command, descriptor = self.link.receive()
            action = command["do"]
            if command.get("unless_stirred") and self.background.has_stirred():
                self.link.send({"event": "stirred"})
                if descriptor is not None:
                    os.close(descriptor)
                continue
            if command.get("peer"):
                command["arguments"]["peer"], descriptor = descriptor, None
            if action == "run":
                options = command["rich"], command["silent"], command["store_history"]
                self.finish(self.shell.run(command["code"], *options))
            elif action == "call":
                self.call(command["function"], command["arguments"])
            else:
                if action == "rehearse":
                    self.rehearse()
                self.finish({})
            if descriptor is not None:
                self.freeze(descriptor)

    def call(self, function: str, arguments: Message) -> None:
        module, _, name = function.rpartition(".")
        try:
            with self.background:
                if module.startswith("takeback_"):
                    target = toolsets.find(function)
                else:
                    target = getattr(importlib.import_module(f"{__package__}.{module}"), name)
                value: Any = target(**arguments)
            has_blob = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], bytes)
            value, blob = value if has_blob else (value, b"")
            require_json(value)
            self.finish({"value": value}, blob)
        except BaseException as error:
            self.finish(errors.record(error))

    def rehearse(self) -> None:
        """Learns which pages a cell writes. The first time, it fills Python's caches instead."""
        for _ in range(1 if self.has_rehearsed else 10):
            self.shell.rehearse()
        if self.has_rehearsed:
            snapshot.learn_hot_pages()
            self.shell.forget_rehearsals()
        self.has_rehearsed = True

    def finish(self, result: Message, blob: bytes = b"") -> None:
        if _getpid() != self.pid:
            # The cell forked, and this is its child running off the end.
            os._exit(0)
        self.link.send({"event": "done", "cells": self.shell.execution_count - 1, **result}, blob)

    def freeze(self, channel: int) -> None:
        children, folder = recovery.note_children(), recovery.working_folder()
        woken = snapshot.freeze(channel, self.link.control.fileno(), self.link.output)
        self.background.mark_still()
        if woken:
            self.pid = _getpid()
            greeting = self.link.receive_greeting()
            losses = self.background.stop_crashed(greeting["crashed_thread"])
            losses += recovery.recover(woken, children, folder)
            if greeting["seed"] is not None:
                recovery.reseed(greeting["seed"])
            listed = names() if greeting["list_names"] else []
            self.link.send({"event": "woke", "losses": losses, "names": listed})


def _preload(link: Link, modules: list[str]) -> list[Message]:
    failures = []
    for module in modules:
        link.send({"event": "importing", "module": module})
        try:
            importlib.import_module(module)
        except BaseException as error:
            failures.append({"module": module, "type": type(error).__name__, "message": str(error)})
    return failures
