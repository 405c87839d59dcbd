"""What the tests of tiers share."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from kvsidecar import Client
from rigs.harness import Sidecar, eventually
from rigs.link import Link

# Maru is on no registry, so it is tested only where this names a running one.
REMOTES = ["valkey", "s3", "mooncake"] + (["maru"] if os.environ.get("KVSIDECAR_DEV_MARU") else [])


def tier(sidecar: Sidecar, index: int = 0) -> dict[str, Any]:
    return dict(sidecar.stats()["tiers"][index])


def start_with(sidecar: Sidecar, *urls: str, **settings: Any) -> Sidecar:
    """Starts it, and waits for its tiers. Unless told otherwise, a busy machine cannot miss the deadline."""
    sidecar.start(tier=" ".join(urls), **({"tier_deadline": "7s"} | settings))
    try:
        eventually(lambda: all(tier["up"] for tier in sidecar.stats()["tiers"]), 60)
    except TimeoutError:
        raise AssertionError(f"a tier did not come up:\n{sidecar.log()}") from None
    return sidecar


def with_options(url: str, **options: object) -> str:
    return url + ("&" if "?" in url else "?") + "&".join(f"{name}={value}" for name, value in options.items())


def key_file(directory: Path, *names: str) -> Path:
    """A file for --tier-key-file. Equal names give equal keys."""
    path = directory / f"keys-{'-'.join(names)}"
    path.write_text("".join(f"{hashlib.sha256(name.encode()).hexdigest()}\n" for name in names))
    return path


def empty_pool(client: Client) -> None:
    """By eviction, since a clear would hide the tiers' objects too."""
    eventually(lambda: client.reserve([client.stats()["size_bytes"]]))
    eventually(lambda: client.stats()["reservations"] == 0)


def evict_all_others(sidecar: Sidecar) -> None:
    """Only what is kept or pinned stays."""
    stats = sidecar.stats()
    with sidecar.client() as client:
        client.reserve([stats["page_bytes"]] * (stats["size_bytes"] // stats["page_bytes"]))
    eventually(lambda: sidecar.stats()["reservations"] == 0)


def holds_nothing(sidecar: Sidecar) -> bool:
    stats = sidecar.stats()
    return not any(stats[name] for name in ("reservations", "views", "pinned_chunks", "held_bytes"))


def link_to(store: Any, **settings: float) -> tuple[Link, str]:
    """A link to Valkey or S3, not yet entered, and the URL of the store through it."""
    link = Link(store.port, **settings)
    return link, re.sub(rf"(?<=:){store.port}\b|(?<=%3A){store.port}\b", str(link.port), store.url())
