"""Run a user's tool so that its exceptions, output, hangs and working directory affect nothing else."""

import asyncio
import ctypes
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from sopeval.core.errors import ToolError, UsageError
from sopeval.core.tools import ToolResult
from sopeval.core.values import Json

T = TypeVar("T")
_CLONE_FS = 0x200
_SECONDS_BETWEEN_LOOKS = 0.1


class ToolCrash(ToolError):
    """A user's tool raised something other than ToolError, or ran out of time."""


class ToolTimeout(ToolCrash):
    """A user's tool ran out of time."""


class ServerError(ToolError):
    """An MCP tool's error result. The protocol does not say whether the tool refused or crashed."""

    @property
    def is_crash(self) -> bool:
        """True for what the Python SDK says of an exception that the tool did not mean to raise."""
        return str(self).rpartition(" ")[0] == "Error executing tool"


class ToolsDown(UsageError):
    """The tools cannot be reached at all. That is no outcome of the model's, so the trial is an `error`."""

    def result(self, tool: str) -> ToolResult:
        """Return what an agent is told. The details are for the operator."""
        return ToolResult.failure(f"{tool} cannot be reached. Try again later.")


class ReplyLost(ToolsDown):
    """The tools' server went away during a call, which may have run."""

    def result(self, tool: str) -> ToolResult:
        return ToolResult.failure(f"The connection was lost during {tool}, so it may have run.", unknown=True)


class _StdoutRedirect:
    """Redirects stdout to stderr while any caller holds it. Calls overlap, so the last to leave undoes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._undo = ExitStack()
        self.directory: Path | None = None
        """The working directory when the first holder came. The last to leave goes back to it."""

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
        stdout, self.directory = sys.stdout, Path.cwd()
        self._undo.callback(setattr, self, "directory", None)
        self._undo.callback(os.chdir, self.directory)
        with suppress(OSError, ValueError):  # where the process has no such descriptors
            stdout.flush()
            saved = os.dup(1)  # child processes and C code write to the descriptor itself
            self._undo.callback(os.close, saved)
            self._undo.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
            self._undo.callback(stdout.flush)
        self._undo.enter_context(redirect_stdout(sys.stderr))


_redirect = _StdoutRedirect()
stdout_to_stderr = _redirect.held


@cache
def _libc() -> Any:
    return None if os.name == "nt" else ctypes.CDLL(None)


def _own_working_directory() -> None:
    """Give this thread a working directory of its own, where the system is Linux and allows it."""
    if hasattr(_libc(), "unshare"):
        _libc().unshare(_CLONE_FS)


def _interrupt(thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    )


class BackgroundLoop:
    """An event loop on a thread of its own, which outlives each run's loop. It starts when first used."""

    def __init__(self, name: str) -> None:
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._starting = threading.Lock()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            if self.thread.ident is None:
                self.loop = asyncio.new_event_loop()
                self.thread.start()
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def _run(self) -> None:
        _own_working_directory()
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # one task's, which asyncio lets through
                self.loop.run_forever()


_tools_loop = BackgroundLoop("async tools")


def run_on_shared_loop(call: Awaitable[Any]) -> Any:
    """Return an async tool's result. All share one loop, so that a module's client or semaphore works."""
    directory, tasks = Path.cwd(), []

    async def run() -> Any:
        tasks.append(asyncio.current_task())
        return await _InDirectory(call, directory)

    future = _tools_loop.start(run())
    try:
        while not wait([future], _SECONDS_BETWEEN_LOOKS).done:  # a plain wait could not be interrupted
            pass
        return future.result()
    finally:
        if future.cancel() and tasks and asyncio.current_task(_tools_loop.loop) in tasks:
            _interrupt(_tools_loop.thread)  # it never awaits, and so holds up every other call


class _InDirectory:
    """Awaits a call, giving it back its own working directory each time that it resumes."""

    def __init__(self, call: Awaitable[Any], directory: Path) -> None:
        self._steps, self._directory = call.__await__(), directory

    def __await__(self) -> Generator[Any, None, Any]:
        home = _redirect.directory or self._directory
        thrown: BaseException | None = None
        while True:
            os.chdir(self._directory)
            try:
                waiting = self._steps.send(None) if thrown is None else self._steps.throw(thrown)
            except StopIteration as end:
                return end.value
            finally:
                self._directory = Path.cwd()
                os.chdir(home)
            try:
                thrown = yield waiting
            except BaseException as error:  # such as a cancellation, which is the call's to handle
                thrown = error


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
        home = _redirect.directory
        _own_working_directory()
        try:
            outcome = function(), None
        except (ToolError, ToolsDown) as error:
            outcome = None, error
        except BaseException as error:  # a user's code can raise anything, or call sys.exit()
            outcome = None, ToolCrash(f"{self._name} failed: {type(error).__name__}: {error}")
        with suppress(OSError):
            os.chdir(home or ".")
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
            _interrupt(self._thread)
            return True
