"""Streams on which an asynchronous copy executes only when it is synchronized.

Everything else runs as it is launched, so code that omits a wait reads stale values.
"""

import threading

from tests.cuda_emulator import trace

_thread_state = threading.local()


class Stream:
    """Has the methods of torch's class and of CuPy's."""

    def __init__(self, device=None, *, non_blocking=False):
        self.device = device
        self._pending_copies = []
        self._completed_count = 0
        self.cuda_stream = self.ptr = id(self)

    def __enter__(self):
        vars(_thread_state).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *exception):
        _thread_state.streams.pop()

    def is_capturing(self):
        return False

    def enqueue(self, copy):
        self._pending_copies.append(copy)

    def get_position(self):
        return self._completed_count + len(self._pending_copies)

    def execute_pending(self, position=None):
        while self._pending_copies and (position is None or self._completed_count < position):
            self._pending_copies.pop(0)()
            self._completed_count += 1

    def wait_event(self, event):
        event.stream.execute_pending(event.position)

    def wait_stream(self, stream):
        stream.execute_pending()

    def synchronize(self, name="synchronize"):
        trace.record_wait(name)
        self.execute_pending()


DEFAULT_STREAM = Stream()


class Event:
    stream, position = DEFAULT_STREAM, 0

    def __init__(self, *, disable_timing=False):
        pass

    def record(self, stream=None):
        self.stream = stream or get_current_stream()
        self.position = self.stream.get_position()

    def synchronize(self):
        trace.record_wait("Event.synchronize")
        self.stream.execute_pending(self.position)


def get_current_stream(device=None):
    return (getattr(_thread_state, "streams", None) or [DEFAULT_STREAM])[-1]


def synchronize_device(device=None):
    get_current_stream().synchronize()
