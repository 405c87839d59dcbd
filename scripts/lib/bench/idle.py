"""The CPU time of a sidecar that has a client and no requests."""

import time
from pathlib import Path

from bench.peers import POOL
from bench.timing import fresh_keys
from rigs.harness import Sidecar, eventually, free_port

SECONDS = 4


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def measure() -> None:
    with Sidecar(size=POOL, http=f"127.0.0.1:{free_port()}") as sidecar, sidecar.start().client() as client:
        assert sidecar.process is not None
        eventually(lambda: client.stats()["capacity_bytes"] == POOL, 120)
        client.put(fresh_keys(128), [b"chunk"] * 128)
        time.sleep(0.5)
        before = cpu_seconds(sidecar.process.pid)
        time.sleep(SECONDS)
        share = (cpu_seconds(sidecar.process.pid) - before) / SECONDS
    print(f"\nAn idle sidecar used {share:.3%} of a core over {SECONDS} s.", flush=True)
