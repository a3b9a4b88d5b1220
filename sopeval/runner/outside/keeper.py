"""Run a command, and end every process that it started: `python keeper.py FD COMMAND...`.

FD is a socket to the runner. The command is stopped when that closes, so also if the runner is killed. If
the command cannot start, the reason is written there. This runs as a script, and imports nothing of ours.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

SECONDS_TO_STOP = 2.0  # between SIGTERM and SIGKILL
_PR_SET_CHILD_SUBREAPER = 36


def main(line: int, command: list[str]) -> int:
    """Return the command's exit status, or 128 plus the signal that ended it."""
    if sys.platform == "linux":  # orphans then become our children, whatever session they have moved to
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        agent = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        os.write(line, str(error.strerror).encode())
        return 127
    signal.signal(signal.SIGTERM, lambda *_: _signal_group(agent.pid, signal.SIGKILL))
    threading.Thread(target=_stop_when_closed, args=(line, agent.pid), daemon=True).start()
    while (ended := os.wait())[0] != agent.pid:
        pass
    _signal_group(agent.pid, signal.SIGKILL)
    _kill_orphans()
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _stop_when_closed(line: int, group: int) -> None:
    with suppress(OSError):
        os.read(line, 1)
    _signal_group(group, signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> None:
    with suppress(OSError):
        os.killpg(group, number)


def _kill_orphans() -> None:
    """Kill our children until there are none: each that dies leaves its own to us."""
    with suppress(OSError):  # there is no /proc, or a child belongs to another user
        while children := _children():
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208  (pathlib is slow to import)
        with suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2:]))
