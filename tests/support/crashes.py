"""Killing a process at each file operation or connection, to test recovery from a crash."""

import os
import signal
import sys
import traceback
from itertools import count

FILE_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.copyfile"}
REQUESTS = {"socket.connect"}


def kill_at_each_event(function, events):
    """Run `function` in a fork that is killed before its first audit event in `events`, then its second, etc.

    Yields after each kill, until `function` completes. Polars and torch do not survive a fork.
    """
    for event_index in count():
        if not (child := os.fork()):
            _run_until_event(function, events, event_index)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == 0:
            assert event_index, "function raised none of the events"
            return
        assert code == -signal.SIGKILL
        yield event_index


def _run_until_event(function, events, event_index):
    counter = count()

    def kill_on_event(event, _):
        if event in events and next(counter) == event_index:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(kill_on_event)
        function()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)
