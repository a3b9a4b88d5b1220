"""Run a user's tool so that its exceptions, output and hangs affect nothing else."""

import asyncio
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress

from sopeval.core.errors import ToolError, UsageError
from sopeval.core.values import Json


class ToolCrash(ToolError):
    """A user's tool raised something other than ToolError, or ran out of time."""


class ToolTimeout(ToolCrash):
    """A user's tool ran out of time."""


class ToolsDown(UsageError):
    """The tools cannot be reached at all. That is no outcome of the model's, so the trial is an `error`."""


class _StdoutRedirect:
    """Redirects stdout to stderr while any caller holds it. Calls overlap, so the last to leave undoes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._undo = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._redirect()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _redirect(self) -> None:
        stdout = sys.stdout
        with suppress(OSError, ValueError):  # where the process has no such descriptors
            stdout.flush()
            saved = os.dup(1)  # child processes and C code write to the descriptor itself
            self._undo.callback(os.close, saved)
            self._undo.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
            self._undo.callback(stdout.flush)
        self._undo.enter_context(redirect_stdout(sys.stderr))


stdout_to_stderr = _StdoutRedirect().held


def run_isolated(name: str, function: Callable[[], Json], timeout: float) -> Json:
    with stdout_to_stderr():
        call = _ToolThread(name, function, timeout)
        wait([call.future], timeout)
        return call.result()


async def await_isolated(name: str, function: Callable[[], Json], timeout: float) -> Json:
    with stdout_to_stderr():
        call = _ToolThread(name, function, timeout)
        try:
            await asyncio.wait([asyncio.wrap_future(call.future)], timeout=timeout)
        except asyncio.CancelledError:
            call.abandon()
            raise
        return call.result()


class _ToolThread:
    """Runs one call on its own thread. A pool would fill up with hung calls, and block the exit."""

    def __init__(self, name: str, function: Callable[[], Json], timeout: float) -> None:
        self.future: Future[tuple[Json, Exception | None]] = Future()
        self._name, self._timeout = name, timeout
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._run, args=(function,), name=f"tool {name}", daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], Json]) -> None:
        outcome: tuple[Json, Exception | None]
        try:
            outcome = function(), None
        except (ToolError, ToolsDown) as error:
            outcome = None, error
        except BaseException as error:  # a user's code can raise anything, or call sys.exit()
            outcome = None, ToolCrash(f"{self._name} failed: {type(error).__name__}: {error}")
        with self._ending:
            self.future.set_result(outcome)

    def result(self) -> Json:
        if self.abandon():
            raise ToolTimeout(f"{self._name} gave no result within {self._timeout:g} seconds.")
        value, error = self.future.result()
        if error is not None:
            raise error
        return value

    def abandon(self) -> bool:
        """End the call if it is still running, so that an endless loop does not slow every later trial."""
        with self._ending:
            if self.future.done():
                return False
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            return True
