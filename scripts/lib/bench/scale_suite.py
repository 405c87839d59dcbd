"""What a large index costs: two sidecars, one with ten times the chunks of the other."""

import contextlib
import hashlib
import random
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from bench.timing import fresh_keys, require, timed
from kvsidecar import Client
from rigs.harness import Sidecar, eventually

COUNTS, CHAIN, PAGE = (100_000, 1_000_000), 125, 4096
HISTORY, MODEL = 2, "model"


def chain(number: int) -> list[bytes]:
    digest = hashlib.shake_128(b"%d" % number).digest(32 * CHAIN)
    return [digest[start : start + 32] for start in range(0, len(digest), 32)]


def resident(sidecar: Sidecar, field: str) -> int:
    assert sidecar.process is not None
    status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def fill(sidecar: Sidecar, count: int) -> float:
    """Returns the seconds that the slowest put took."""
    slowest = 0.0
    with sidecar.client(model=MODEL) as client:
        eventually(lambda: client.stats()["capacity_bytes"] == count * PAGE, 300)
        # Enough passes through the pool to fill eviction's history. It has no reuse to learn from, so
        # it keeps the chains that come last.
        for number in range(-HISTORY * count // CHAIN, count // CHAIN):
            keys = chain(number)
            elapsed, stored = timed(client.put, keys, keys)
            require(stored == CHAIN, "a put was cut short")
            slowest = max(slowest, elapsed)
    return slowest


def restart(sidecar: Sidecar) -> float:
    """From starting the process to the first hit."""
    sidecar.stop()
    start = time.perf_counter()
    with sidecar.start().client() as client:
        require(client.lookup(chain(0)) == CHAIN, "the restarted sidecar missed")
        return time.perf_counter() - start


def count_served(client: Client, count: int) -> int:
    served, buffers = 0, [bytearray(32) for _ in range(CHAIN)]
    for keys in map(chain, range(count // CHAIN)):
        filled = client.get_into(keys, buffers)
        require(list(map(bytes, buffers[:filled])) == keys[:filled], "wrong bytes")
        served += filled
    return served


def slowest_hit_during_clear(sidecar: Sidecar) -> float:
    """The most CPU time that the sidecar spends between a lookup and its reply, while all else is erased."""
    assert sidecar.process is not None
    # Linux's clock of another process's CPU time.
    clock = ~sidecar.process.pid << 3 | 2
    keys, slowest = fresh_keys(CHAIN), 0.0
    with sidecar.client(model="kept") as client, ThreadPoolExecutor() as threads:
        require(client.put(keys, keys) == CHAIN, "a put was cut short")
        clear = threads.submit(sidecar.run, "clear", "--model", MODEL)
        while not clear.done() or client.stats()["erasing_bytes"]:
            for _ in range(100):
                start = time.clock_gettime(clock)
                require(client.lookup(keys) == CHAIN, "a lookup missed")
                slowest = max(slowest, time.clock_gettime(clock) - start)
        clear.result()
        require(client.stats()["chunks"] == CHAIN, "the clear has left chunks")
    return slowest


def main() -> None:
    rows: dict[str, list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        sidecars, clients = [], {}
        for count in COUNTS:
            sidecar = stack.enter_context(Sidecar(size=count * PAGE, page_size=PAGE)).start()
            sidecars.append(sidecar)
            rows["slowest put in filling, ms"].append(1e3 * fill(sidecar, count))
            rows["heap, bytes a chunk"].append(resident(sidecar, "RssAnon") / count)
            rows["heap and records, bytes"].append(resident(sidecar, "VmRSS") / count)
            rows["restart to first hit, ms"].append(1e3 * median(restart(sidecar) for _ in range(3)))
            rows["heap after restart, bytes"].append(resident(sidecar, "RssAnon") / count)
            clients[count] = stack.enter_context(sidecar.client(model=MODEL))
            rows["served after kill -9, %"].append(100 * count_served(clients[count], count) / count)

        seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
        for _ in range(20):
            for count, client in clients.items():
                for keys in [chain(random.randrange(count // CHAIN)) for _ in range(100)]:
                    elapsed, hits = timed(client.lookup, keys)
                    require(hits == CHAIN, "a lookup missed")
                    seconds["lookup", count].append(elapsed)
        buffers = [bytes(PAGE)] * CHAIN
        for _ in range(20):
            for count, client in clients.items():
                seconds["evicting put", count] += [
                    timed(client.put, fresh_keys(CHAIN), buffers)[0] for _ in range(25)
                ]
        for (call, _), samples in seconds.items():
            rows[f"{call} of {CHAIN}, µs"].append(1e6 * median(samples))
        rows["hit during a clear, CPU ms"] = [1e3 * slowest_hit_during_clear(it) for it in sidecars]

    print(f"\n{'chunks':28}{COUNTS[0]:>12,}{COUNTS[1]:>12,}{'ratio':>8}")
    for name, (small, large) in rows.items():
        print(f"{name:28}{small:12.1f}{large:12.1f}{large / small:8.2f}")
