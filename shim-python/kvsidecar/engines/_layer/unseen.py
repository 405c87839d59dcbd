"""What cannot be seen is never shared: it goes into an identity as a text that no other launch has."""

import functools
import logging
import secrets

logger = logging.getLogger("kvsidecar")

_PRIVATE = "private to one launch: "


class Unseen(Exception):
    """Something that decides the KV cannot be read. The message says what, as a clause."""


def private(reason: object) -> str:
    """A new text at each call. Each reason is logged once in a process."""
    _warn(str(reason))
    return f"{_PRIVATE}{secrets.token_hex(16)}"


def is_private(value: object) -> bool:
    """Whether it has such a text anywhere in it."""
    return _PRIVATE in repr(value)


@functools.cache
def _warn(reason: str) -> None:
    logger.warning("this engine shares no chunks with others, nor with its own next start, since %s", reason)
