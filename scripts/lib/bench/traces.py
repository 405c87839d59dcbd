"""Traces in Mooncake's format."""

import gzip
import hashlib
import json
from collections.abc import Sequence
from typing import Any


def read_trace(path: str) -> list[dict[str, Any]]:
    with (gzip.open if path.endswith(".gz") else open)(path, "rt") as file:
        return [json.loads(line) for line in file.read().splitlines() if line]


def chains_of(trace: Sequence[Sequence[int]]) -> list[list[bytes]]:
    return [[hashlib.sha256(b"%d" % block).digest() for block in request] for request in trace]
