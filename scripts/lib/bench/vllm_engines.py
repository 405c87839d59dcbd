"""Three `vllm serve` that differ only in their connector, alive side by side and taking turns."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rigs import vllm_plugin
from rigs.harness import Sidecar, eventually, free_port, running
from rigs.vllm_server import CONNECTOR, Server, launch, long_prompt

T = TypeVar("T")

PLAIN, OURS, LMCACHE = "no connector", "kvsidecar", "LMCache's server"
CHUNK_TOKENS, POOL_GIB = 128, 2
CACHE_TOKENS = 34 * CHUNK_TOKENS
_TOKEN_BYTES = 30 * 2 * 3 * 64 * 4
_FLAGS = ["--max-model-len", "4096", "--kv-cache-memory-bytes", str(CACHE_TOKENS * _TOKEN_BYTES)]
# Left to itself, vLLM computes on another number of cores when it has a connector.
_ENVIRONMENT = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "1", "VLLM_SERVER_DEV_MODE": "1", vllm_plugin.LMCACHE: "1"}
# A worker spins for a second after its last step, which the next engine would pay for.
REST_SECONDS = 1.1


class Engines:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.sidecar = stack.enter_context(Sidecar(size=f"{POOL_GIB}GiB")).start()
        self._ours = stack.enter_context(contextlib.ExitStack())
        port = stack.enter_context(_lmcache_server(self.sidecar.directory))
        lmcache = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": port,
                "lmcache.mp.save_decode_cache": True,
            },
        }
        self.servers = {
            PLAIN: stack.enter_context(self._launch("plain", None)),
            OURS: self._ours.enter_context(self._launch("ours", CONNECTOR)),
            LMCACHE: stack.enter_context(self._launch("lmcache", lmcache)),
        }
        for server in self.servers.values():
            _warm_up(server)

    def restart_ours(self) -> None:
        self._ours.close()
        self.servers[OURS] = self._ours.enter_context(self._launch("ours", CONNECTOR))
        _warm_up(self.servers[OURS], seed=-2)

    def take_turns(self, names: Sequence[str], number: int, work: Callable[[Server], T]) -> dict[str, T]:
        """Each round has another engine go first."""
        results, first = {}, number % len(names)
        for name in [*names[first:], *names[:first]]:
            time.sleep(REST_SECONDS)
            results[name] = work(self.servers[name])
        return {name: results[name] for name in names}

    def _launch(
        self, name: str, transfer: dict[str, Any] | None
    ) -> contextlib.AbstractContextManager[Server]:
        log = self.sidecar.directory / f"{name}.log"
        return launch(transfer, log, _FLAGS, KVSIDECAR_SOCKET=self.sidecar.socket, **_ENVIRONMENT)


def _warm_up(server: Server, seed: int = 0) -> None:
    server.wait_until_ready()
    server.complete(long_prompt(2 * CHUNK_TOKENS + 8, 10_000 + seed), 2)


@contextlib.contextmanager
def _lmcache_server(directory: Path) -> Iterator[int]:
    """With our chunk size, so that a hit leaves both the same tokens to compute."""
    port, log, segment = free_port(), directory / "lmcache-server.log", f"lmcache_l1_pool_{directory.name}"
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {free_port()}"
    flags += f" --l1-size-gb {POOL_GIB} --no-l1-use-lazy --eviction-policy LRU --chunk-size {CHUNK_TOKENS}"
    flags += f" --supported-transfer-mode engine_driven --shm-name {segment}"

    def is_listening() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"LMCache's server did not start:\n{log.read_text()[-6000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        with running(["lmcache", "server", *flags.split()], log) as process:
            eventually(is_listening, 180)
            yield port
    finally:
        Path("/dev/shm", segment).unlink(missing_ok=True)
