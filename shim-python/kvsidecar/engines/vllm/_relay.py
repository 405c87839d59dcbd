"""Carries the scheduler's questions to the workers, and their answers back, with the engine's own steps."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from kvsidecar.engines.vllm._messages import Question

# What a question may take beside its own work, since each way waits for a step. It bounds a lost answer.
_SLACK_SECONDS = 30.0


@dataclass
class _Awaited:
    ranks: Sequence[int]
    deadline: float
    result: Future[list[Any] | None] = field(default_factory=Future)
    answers: dict[int, Any] = field(default_factory=dict)


class Relay:
    """Any thread may ask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = count()
        self._unsent: dict[int, Question] = {}
        self._awaited: dict[int, _Awaited] = {}
        self._is_closed = False

    def ask(self, question: Question, seconds: float = 0.0) -> Future[list[Any] | None]:
        """Each rank's answer, or None if one of them has not come in time."""
        awaited = _Awaited(question.ranks, time.monotonic() + seconds + _SLACK_SECONDS)
        with self._lock:
            if self._is_closed:
                awaited.result.set_result(None)
            else:
                number = next(self._numbers)
                self._unsent[number] = question
                self._awaited[number] = awaited
        return awaited.result

    def is_busy(self) -> bool:
        return bool(self._awaited)

    def take(self) -> dict[int, Question]:
        """The questions for the next step."""
        now = time.monotonic()
        with self._lock:
            questions = self._unsent
            self._unsent = {}
            numbers = [number for number, awaited in self._awaited.items() if awaited.deadline < now]
            late = [self._awaited.pop(number) for number in numbers]
        for awaited in late:
            awaited.result.set_result(None)
        return questions

    def hear(self, answers: Sequence[tuple[int, int, Any]]) -> None:
        for number, rank, answer in answers:
            if awaited := self._awaited.get(number):
                awaited.answers[rank] = answer
                if len(awaited.answers) == len(awaited.ranks):
                    with self._lock:
                        del self._awaited[number]
                    awaited.result.set_result([awaited.answers[rank] for rank in awaited.ranks])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        while self._awaited:
            self._awaited.popitem()[1].result.set_result(None)
