"""Chunks whose bytes follow from their keys, so that any read can be checked."""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from kvsidecar import Client

KIB, MIB = 1 << 10, 1 << 20

Content = Callable[[bytes, int], bytes]


def chain(name: object, count: int) -> list[bytes]:
    return [hashlib.sha256(f"{name}/{index}".encode()).digest() for index in range(count)]


def fresh(count: int) -> list[bytes]:
    """A chain that no store has yet."""
    return chain(uuid.uuid4(), count)


def of_tenant(tenant: str, keys: Sequence[bytes]) -> list[bytes]:
    """The keys that a tenant's chunks are stored under."""
    return [hashlib.sha256(b"kvsidecar/tenant/1" + key + tenant.encode()).digest() for key in keys]


def payload(key: bytes, size: int) -> bytes:
    pattern = hashlib.shake_128(key).digest(min(size, 4099))
    return (pattern * (size // len(pattern) + 1))[:size]


def store(
    client: Client, keys: Sequence[bytes], size: int, content: Content = payload, **options: Any
) -> int:
    return client.put(keys, [content(key, size) for key in keys], **options)


def verified(
    client: Client, keys: Sequence[bytes], size: int, content: Content = payload, **options: Any
) -> int:
    """How many leading chunks are served. Those that are must be right."""
    buffers = [bytearray(size) for _ in keys]
    count = client.get_into(keys, buffers, **options)
    for key, buffer in zip(keys[:count], buffers, strict=False):
        assert hashlib.sha256(buffer).digest() == hashlib.sha256(content(key, size)).digest(), key.hex()
    return count


def turn_over(client: Client, name: object, total: int, size: int = MIB) -> None:
    """Writes `total` bytes of unrelated chunks."""
    for key in chain(name, total // size):
        store(client, [key], size)
