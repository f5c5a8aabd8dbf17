"""The event loop, which runs between cells as well as in them, and interruption."""

import _signal
import asyncio
import contextvars
import functools
import select
import selectors
from collections.abc import Callable, Coroutine
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

from .link import Link

T = TypeVar("T")


class Background:
    def __init__(self, link: Link) -> None:
        control = link.control.fileno()
        selector = selectors.EpollSelector()
        self.loop: Any = asyncio.SelectorEventLoop(selector)
        self.was_interrupted = False
        self._has_missed_interrupt = False
        self._link, self._control = link, control
        self._events = select.poll()
        self._events.register(control, select.POLLIN)
        self._events.register(selector.fileno(), select.POLLIN)
        self.in_user_code = False
        self.cell: asyncio.Task[Any] | None = None
        self._watched = selector.get_map()
        asyncio.set_event_loop(self.loop)
        self._allow_blocking_runs()
        self._listen_for_interrupts()

    def run_until_command(self) -> None:
        while True:
            is_idle = not self.loop._ready and not self.loop._scheduled
            ready = self._events.poll(None if is_idle else 0)
            if self._control in dict(ready):
                return
            self.loop.add_reader(self._control, self.loop.stop)
            try:
                # A task may raise these through the loop. It ends that task, not the kernel.
                with suppress(KeyboardInterrupt, SystemExit):
                    self.loop.run_forever()
            finally:
                self.loop.remove_reader(self._control)

    def has_tasks(self) -> bool:
        """Whether the loop may run anything before the next cell. It always watches one pipe."""
        loop = self.loop
        return bool(
            loop._ready or loop._scheduled or loop._signal_handlers or len(self._watched) > 1
        )

    def __enter__(self) -> None:
        """For user code: it can be interrupted, and the loop seems to run, as in a Jupyter cell."""
        self.was_interrupted = False
        self._listen_for_interrupts()
        asyncio._set_running_loop(self.loop)
        try:
            self.in_user_code = True
            if self._has_missed_interrupt:
                # Only the supervisor knows which command it was for, and repeats one for this.
                self._has_missed_interrupt = False
                self._link.send({"event": "missed_interrupt"})
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self.in_user_code = False
        asyncio._set_running_loop(None)

    def run_cell(self, cell: Coroutine[Any, Any, T]) -> T:
        """Runs a cell that awaits."""
        variables: dict[contextvars.ContextVar[Any], Any] = {}

        async def run() -> T:
            try:
                return await cell
            finally:
                variables.update(contextvars.copy_context())

        task: asyncio.Task[T] = self.loop.create_task(run())
        outer, self.cell = self.cell, task
        try:
            while not task.done():
                try:
                    self.loop.run_until_complete(task)
                except (KeyboardInterrupt, SystemExit):
                    # Raised by another task, through the loop.
                    if self.was_interrupted:
                        task.cancel()
            return task.result()
        finally:
            self.cell = outer
            # A task has a context of its own, where NumPy and `decimal` keep their settings.
            for variable, value in variables.items():
                variable.set(value)

    def _listen_for_interrupts(self) -> None:
        # `signal.signal` would also look both handlers up in an enum, by way of two exceptions.
        _signal.signal(_signal.SIGINT, self._interrupt)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if frame and frame.f_code is Background.__exit__.__code__:
            return
        self.was_interrupted = True
        in_task = asyncio.current_task(self.loop) is not None
        if self.cell and not in_task:
            self.loop.call_soon_threadsafe(self.cell.cancel)
        elif self.in_user_code or in_task:
            raise KeyboardInterrupt
        else:
            self._has_missed_interrupt = True

    def _allow_blocking_runs(self) -> None:
        """Lets a cell that does not await call ``asyncio.run``, which Jupyter refuses."""

        def stepping_aside(function: Callable[..., T]) -> Callable[..., T]:
            @functools.wraps(function)
            def run(*arguments: Any, **options: Any) -> T:
                if self.loop.is_running() or asyncio._get_running_loop() is not self.loop:
                    return function(*arguments, **options)
                asyncio._set_running_loop(None)
                try:
                    return function(*arguments, **options)
                finally:
                    asyncio.set_event_loop(self.loop)
                    asyncio._set_running_loop(self.loop)

            return run

        targets: list[tuple[Any, str]] = [
            (asyncio, "run"),
            (asyncio.BaseEventLoop, "run_until_complete"),
            (asyncio.BaseEventLoop, "run_forever"),
        ]
        if runner := getattr(asyncio, "Runner", None):
            targets.append((runner, "run"))
        for owner, name in targets:
            setattr(owner, name, stepping_aside(getattr(owner, name)))
        # Scripts end with `get_event_loop().close()`, but later cells need this loop.
        self.loop.close = lambda: None
