"""Put, get and lookup through the Python API. Every byte that is read is checked."""

import contextlib
import mmap
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import msgspec
import numpy as np
import valkey
import zmq

from bench.timing import fresh_keys, percentile, require, timed
from harness import Sidecar, eventually, running

CHUNKS, ROUNDS, LOOKUP_KEYS = 64, 9, 128
POOL = 1 << 30
ECHO = """
import sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(sys.argv[1])
while True:
    socket.send_multipart(socket.recv_multipart())
"""


class Store(Protocol):
    def put(self, keys: Sequence[bytes], buffers: Sequence[Any]) -> int: ...
    def get_into(self, keys: Sequence[bytes], buffers: Sequence[Any]) -> int: ...


class Memcpy:
    """One thread, into touched shared memory, which it goes round as a full pool does."""

    def __init__(self) -> None:
        self.memory = np.frombuffer(mmap.mmap(-1, POOL), np.uint8)
        self.memory[:] = 1
        self.start = self.end = 0

    def put(self, keys: Sequence[bytes], buffers: Sequence[Any]) -> int:
        size = buffers[0].nbytes
        self.start = self.end if self.end + size * len(keys) <= POOL else 0
        self.end = self.start + size * len(keys)
        for slot, buffer in zip(self.memory[self.start : self.end].reshape(-1, size), buffers, strict=True):
            np.copyto(slot, buffer)
        return len(keys)

    def get_into(self, keys: Sequence[bytes], buffers: Sequence[Any]) -> int:
        for slot, buffer in zip(
            self.memory[self.start : self.end].reshape(len(keys), -1), buffers, strict=True
        ):
            np.copyto(buffer, slot)
        return len(keys)


class Valkey:
    def __init__(self, socket: Path) -> None:
        self.client = valkey.Valkey(unix_socket_path=str(socket))

    def put(self, keys: Sequence[bytes], buffers: Sequence[Any]) -> int:
        pipeline = self.client.pipeline(transaction=False)
        for key, buffer in zip(keys, buffers, strict=True):
            pipeline.set(key, buffer.data)
        return sum(pipeline.execute())

    def get_into(self, keys: Sequence[bytes], buffers: Sequence[Any]) -> int:
        for value, buffer in zip(self.client.mget(keys), buffers, strict=True):
            buffer.data[:] = value
        return len(keys)


@contextlib.contextmanager
def valkey_server(directory: Path) -> Iterator[Valkey]:
    socket = directory / "valkey"
    command = [
        "valkey-server",
        "--port",
        "0",
        "--unixsocket",
        str(socket),
        "--save",
        "",
        "--dir",
        str(directory),
    ]
    command += ["--maxmemory", str(POOL), "--maxmemory-policy", "allkeys-lru"]
    with running(command, directory / "valkey.log"):
        eventually(socket.exists)
        yield Valkey(socket)


def throughput(stores: dict[str, Store], size: int) -> None:
    source = np.random.default_rng(0).integers(0, 256, (CHUNKS, size), np.uint8)
    target = np.ones_like(source)
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        for name, store in stores.items():
            keys = fresh_keys(CHUNKS)
            source += 1
            for method, buffers in [(store.put, source), (store.get_into, target)]:
                elapsed, count = timed(method, keys, list(buffers))
                require(count == CHUNKS, f"{name} took or gave {count} of {CHUNKS} chunks")
                seconds[name, method.__name__].append(elapsed)
            require(np.array_equal(source, target), f"{name} gave wrong bytes")

    title = f"{CHUNKS} chunks of {size >> 10} KiB"
    print(f"\n{title:24}{'put GB/s':>10}{'/memcpy':>9}{'get GB/s':>10}{'/memcpy':>9}")
    for name in stores:
        cells = ""
        for call in ("put", "get_into"):
            own, plain = median(seconds[name, call]), median(seconds["memcpy", call])
            cells += f"{source.nbytes / own / 1e9:10.2f}{plain / own:9.2f}"
        print(f"{name:24}{cells}")


def latency(calls: dict[str, Callable[[], object]]) -> None:
    micros: dict[str, list[float]] = defaultdict(list)
    for _ in range(20):
        for name, call in calls.items():
            samples = [timed(call) for _ in range(250)]
            require(all(count == LOOKUP_KEYS for _, count in samples), f"{name} missed")
            micros[name] += [elapsed * 1e6 for elapsed, _ in samples]
    print(f"\n{f'lookup of {LOOKUP_KEYS} keys':24}{'p50 µs':>10}{'/echo':>9}{'p99 µs':>10}{'/echo':>9}")
    for name in calls:
        pairs = [(percentile(micros[name], p), percentile(micros["pyzmq echo"], p)) for p in (50, 99)]
        print(f"{name:24}" + "".join(f"{own:10.0f}{own / echo:9.2f}" for own, echo in pairs))


def main() -> None:
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sidecar = stack.enter_context(Sidecar(size=POOL)).start()
        client = stack.enter_context(sidecar.client())
        one_thread = stack.enter_context(sidecar.client(copy_threads=1))
        peer = stack.enter_context(valkey_server(directory))
        eventually(lambda: client.stats()["capacity_bytes"] == POOL, 120)
        stores: dict[str, Store] = {"memcpy": Memcpy(), "kvsidecar": client}
        stores |= {"kvsidecar, one thread": one_thread, "Valkey": peer}
        # The clients populate their mappings in the background.
        time.sleep(2)
        for size in (4 << 20, 256 << 10):
            throughput(stores, size)

        keys = fresh_keys(LOOKUP_KEYS)
        for store in (client, peer):
            store.put(keys, list(np.zeros((LOOKUP_KEYS, 64), np.uint8)))
        endpoint, message = f"ipc://{directory}/echo", msgspec.msgpack.encode(keys)
        stack.enter_context(running([sys.executable, "-c", ECHO, endpoint], directory / "echo.log"))
        dealer = stack.enter_context(zmq.Context().socket(zmq.DEALER))
        dealer.connect(endpoint)

        def echo() -> int:
            dealer.send(message)
            return LOOKUP_KEYS * (dealer.recv() == message)

        echo()
        latency(
            {
                "pyzmq echo": echo,
                "kvsidecar": lambda: client.lookup(keys),
                "Valkey (EXISTS)": lambda: peer.client.exists(*keys),
            }
        )
