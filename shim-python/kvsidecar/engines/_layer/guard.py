"""Keeps an engine module's exceptions from its engine."""

import logging
import traceback
from collections.abc import Callable
from types import TracebackType

logger = logging.getLogger("kvsidecar")


class Guard:
    """Swallows an exception in its block. What follows the block is what the engine gets instead:

        with guard:
            return look_up(request)
        return 0

    Each exception is counted, and each cause is logged once. It is safe across threads.
    """

    def __init__(self, count_error: Callable[[], None]) -> None:
        self._count_error = count_error
        self._logged: set[object] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        # Not by its message, which may differ for each request.
        *_, (frame, line) = traceback.walk_tb(trace)
        cause = (kind, frame.f_code, line)
        if cause not in self._logged:
            self._logged.add(cause)
            # As text, since a log record would keep the frames, and any views that they hold.
            logger.error(
                "the engine goes on without the cache where this fails. It is logged once, and counted in "
                "`kvsidecar stats` as engine_errors.\n%s",
                "".join(traceback.format_exception(error)).rstrip(),
            )
        self._count_error()
        return True
