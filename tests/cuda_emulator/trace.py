"""A log of the emulator's launches, and of the points at which the host would synchronize."""

import sys
from contextlib import contextmanager
from typing import NamedTuple


class Operand(NamedTuple):
    shape: tuple[int, ...]
    address: int


class Call(NamedTuple):
    name: str
    operands: list[Operand]
    caller: str | None
    launch_count: int  # before this call


class Trace(NamedTuple):
    launches: list[Call]
    waits: list[Call]


_active_traces = []
wait_prohibitions = []  # if it is not empty, a wait raises with its last entry


@contextmanager
def record_calls():
    _active_traces.append(trace := Trace([], []))
    try:
        yield trace
    finally:
        _active_traces.pop()


def record_launch(name, operands=()):
    for trace in _active_traces:
        trace.launches.append(Call(name, list(operands), find_caller(), len(trace.launches)))


def record_wait(name):
    if wait_prohibitions:
        raise RuntimeError(
            f"{name} waits for the GPU, which is not allowed {wait_prohibitions[-1]}"
        )
    for trace in _active_traces:
        trace.waits.append(Call(name, [], find_caller(), len(trace.launches)))


def find_caller():
    """Return the innermost running line of anypca, or None if a test made the call."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("anypca"):
        frame = frame.f_back
    return frame and f"{frame.f_globals['__name__']}:{frame.f_lineno}"
