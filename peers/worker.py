"""Keeps a `Session` in another process, and replaces that process when a contender crashes, hangs or faults the GPU."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from contenders import Settings
from session import Session

_T = TypeVar("_T")


class Failed(Exception):
    """The call raised an exception."""


class Lost(Failed):
    """The call took its process with it."""


class Hung(Lost):
    """The call did not return in time."""


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, seconds: float, method: Callable[..., _T], *arguments: object) -> _T:
        """Runs a method of `Session`, for at most this long."""
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send((method, arguments))
            if not pipe.poll(max(seconds, 0)):
                self.stop()
                raise Hung(f"no answer in {seconds:.0f} s")
            answer: _T | Failed = pipe.recv()
        except (EOFError, ConnectionError):
            process.join(5)
            answer = Lost(f"the process ended with status {process.exitcode}")
        if isinstance(answer, Lost):
            self.stop()
        if isinstance(answer, Failed):
            raise answer
        return answer

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._settings))
        process.start()
        theirs.close()
        return process, ours


def _serve(pipe: Connection, settings: Settings) -> None:
    torch.set_grad_enabled(False)
    session = Session(settings)
    while True:
        method, arguments = pipe.recv()
        pipe.send(_answer(session, method, arguments))


def _answer(session: Session, method: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    try:
        return method(session, *arguments)
    except Exception as error:
        # A peer's bare assertion says nothing without its place.
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{type(error).__name__}: {str(error)[:2000]} ({place.filename.rpartition('/')[2]}:{place.lineno})"
    try:
        session.check_health()
    except Exception:
        return Lost(reason)
    return Failed(reason)
