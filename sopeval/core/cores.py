"""Share work among the machine's cores, in forked processes: the work need not be picklable."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import get_context, parent_process
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")


def usable_cores() -> int:
    """Return how many jobs `forked` can run at once. Only Linux can fork safely."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1


@contextmanager
def forked(jobs: Sequence[Callable[[], T]]) -> Iterator[Callable[[], list[T]]]:
    """Start each job in a process, and yield a function that waits for their results.

    That function itself runs a single job, and any whose process failed, so that an error is raised here.
    """
    with ExitStack() as stack:
        pipes = [_started(job, stack) if len(jobs) > 1 else None for job in jobs]
        yield lambda: [_result(job, pipe) for job, pipe in zip(jobs, pipes, strict=True)]


def _started(job: Callable[[], T], stack: ExitStack) -> "Connection[None, T]":
    context = get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    with theirs:
        process = context.Process(target=_work, args=(job, theirs))
        process.start()
    stack.callback(process.join)
    stack.callback(process.kill)
    return stack.enter_context(ours)


def _work(job: Callable[[], T], pipe: "Connection[T, None]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # end quietly with the parent
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.freeze()  # or a collection would copy every page of the parent's
    with suppress(Exception):
        pipe.send(job())


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _result(job: Callable[[], T], pipe: "Connection[None, T] | None") -> T:
    if pipe:
        with suppress(EOFError, OSError):
            return pipe.recv()
    return job()
