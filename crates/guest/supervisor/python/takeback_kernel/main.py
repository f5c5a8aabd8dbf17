"""The kernel's life: start, then obey one command after another."""

import gc
import importlib
import os
import sys
from _thread import _count as count_threads
from collections.abc import Callable
from typing import Any

from . import errors, inside, process, recovery, snapshot, toolsets
from .background import Background
from .link import Link, Message, require_json
from .shell import Shell
from .variables import names

# Of the commands and their answers. `kernel/protocol.rs` has the other side, and the same number.
VERSION = 1

Answer = tuple[Message, bytes]

_getpid = os.getpid


def main(control: int) -> None:
    link = Link(control)
    link.take_over_standard_streams()
    process.prepare(link.control.fileno())
    kernel = Kernel(link)
    sys.path.insert(0, "")
    kernel.serve()


class Kernel:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.background = Background(link)
        self.shell = Shell.start(link, self.background)
        self.pid = _getpid()
        self.has_rehearsed = self.is_learning = False
        self.is_throwaway = False
        # Came with the command: the channel of the snapshot to take, unless the command takes it.
        self.descriptor: int | None = None
        self.commands: dict[str, Callable[..., Answer | None]] = {
            "load": toolsets.load,
            "start": self.start,
            "rehearse": self.rehearse,
            "run": lambda **cell: (self.shell.run(**cell), b""),
            "call": self.call,
            "names": lambda: self.attempt(names),
            "last_error": lambda evaluate: self.attempt(lambda: errors.last_error(evaluate)),
            "evaluate": self.evaluate,
            "diff": self.diff,
            "freeze": lambda: None,
        }
        recovery.watch()
        inside.listen(link, self.background, self.freeze, self.serve)

    def serve(self) -> None:
        while True:
            if not self.is_throwaway:
                self.background.run_until_command()
            command, self.descriptor = self.link.receive()
            answer = self.commands[command.pop("do")](**command)
            if _getpid() != self.pid:
                # The cell forked, and this is its child running off the end.
                os._exit(0)
            # Answering first is quicker. But a thread could then crash or keep the GIL, and a
            # cell that was said to have run would be in no snapshot.
            if answer and not count_threads():
                self.send(*answer)
                answer = None
            if (self.descriptor is None or not self.freeze(self.descriptor)) and answer:
                self.send(*answer)
            del answer

    def start(self, preload: list[str]) -> None:
        failures = []
        for module in preload:
            self.link.send({"event": "importing", "module": module})
            try:
                importlib.import_module(module)
            except BaseException as error:
                kind = type(error).__name__
                failures.append({"module": module, "type": kind, "message": str(error)})
        self.shell.note_start()
        # The collector writes to every object that it visits, which would copy their pages.
        gc.freeze()
        gc.enable()
        python = sys.version.split()[0]
        self.link.send({"event": "ready", "python": python, "failed_preloads": failures})

    def rehearse(self) -> Answer:
        """Learns which pages a cell writes. The first time, it fills Python's caches instead."""
        for _ in range(1 if self.has_rehearsed else 10):
            self.shell.rehearse()
        self.is_learning, self.has_rehearsed = self.has_rehearsed, True
        return {}, b""

    def call(self, function: str, arguments: Message, in_fork: bool) -> Answer:
        def call() -> Answer:
            return self.attempt(lambda: toolsets.find(function)(**arguments))

        if not in_fork:
            return call()
        result, blob = self.attempt(lambda: process.call_in_fork(call, self.link.output))
        return result.get("value", result), blob

    def evaluate(self, expression: str) -> Answer:
        # An interrupt is now for the expression, and not for a cell that awaits.
        cell, self.background.cell = self.background.cell, None
        return self.attempt(lambda: inside.evaluate(expression, cell))

    def diff(self, is_older: bool, hide_from: list[str]) -> Answer:
        from .difference import answer, compare

        peer, self.descriptor = self.descriptor, None
        assert peer is not None
        return self.attempt(lambda: (answer if is_older else compare)(peer, hide_from))

    def attempt(self, function: Callable[[], Any]) -> Answer:
        try:
            with self.background:
                value = function()
            has_blob = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], bytes)
            value, blob = value if has_blob else (value, b"")
            require_json(value)
            return {"value": value}, blob
        except BaseException as error:
            return errors.record(error), b""

    def send(self, result: Message, blob: bytes) -> None:
        done = {"event": "done", "cells": self.shell.execution_count - 1, **self.writes()}
        try:
            self.link.send({**done, **result}, blob)
        except ValueError as error:
            self.link.send({**done, **errors.record(error)})

    def writes(self) -> Message:
        """Lets the supervisor see whether background work writes anything after this message."""
        if count_threads() or self.background.has_tasks():
            return {"writes": process.count_writes() + 1}
        return {}

    def freeze(self, channel: int) -> bool:
        """Returns False in this process, and later True in each clone."""
        if self.is_learning:
            # Only now, so that the pages written in answering are among them.
            self.is_learning = False
            snapshot.learn_hot_pages()
            self.shell.forget_rehearsals()
        link, notes = self.link, recovery.note()
        has_tasks = self.background.has_tasks()
        woken = snapshot.freeze(channel, link.control.fileno(), link.output, has_tasks, notes.steps)
        if not woken:
            return False
        self.pid = _getpid()
        self.is_throwaway = woken.purpose in (snapshot.COPY, snapshot.LOOK)
        greeting = link.receive_greeting()
        losses = recovery.recover(woken, notes, self.background.loop, greeting)
        listed = names() if greeting["list_names"] else []
        found = {"losses": losses, "names": listed, "is_explained": woken.is_explained}
        link.send({"event": "woke", "version": VERSION, **found, **self.writes()})
        return True
