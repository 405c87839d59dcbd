"""A real vLLM in the test's process with either of our LMCache connectors, and LMCache's real server."""

import contextlib
import importlib
import json
import multiprocessing
import socket

import pytest
import torch

from engines import lmcache_rig, vllm_engine
from rigs.harness import eventually, free_port, running

CHUNK = 128
ADAPTER = {"type": "plugin", "module_path": "kvsidecar.engines.lmcache", "class_name": "KVSidecarL2Adapter"}
# A cold run then ends its steps where a hit ends, so that even in bfloat16 both give the same answer.
OPTIONS = {"block_size": vllm_engine.BLOCK, "max_num_batched_tokens": CHUNK, "async_scheduling": False}


@contextlib.contextmanager
def lmcache_server(sidecar, port, log):
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {free_port()} --l1-size-gb 0.1"
    flags += " --no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode engine_driven"
    flags += f" --chunk-size {CHUNK}"

    def is_listening():
        assert server.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = ["lmcache", "server", *flags.split(), "--l2-adapter", json.dumps(ADAPTER)]
    with running(command, log, KVSIDECAR_SOCKET=sidecar.socket) as server:
        eventually(is_listening, 180)
        yield server


def through_server(model, sidecar, port, settings=None, wrap=dict, **options):
    address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    transfer = {
        "kv_connector": "KVSidecarLMCacheMPConnector",
        "kv_connector_module_path": "kvsidecar.engines.lmcache",
        "kv_role": "kv_both",
        "kv_connector_extra_config": address | (settings or {}),
    }
    return vllm_engine.engine(model, sidecar, wrap=lambda _: wrap(transfer), **OPTIONS | options)


def copy_blocks(memory, cache, slots, is_load):
    """Between one layer of a chunk and its blocks, whose bytes it takes as they are."""
    blocks = slots[:: vllm_engine.BLOCK] // vllm_engine.BLOCK
    shaped = memory.view(len(blocks), *cache.shape[1:])
    if is_load:
        cache[blocks] = shaped
    else:
        shaped.copy_(cache[blocks])


class PagedChunks(lmcache_rig.WholeChunks):
    """LMCache's own copies to and from an engine's blocks need a GPU."""

    def from_gpu(self, memory, start, end, kvcaches, slot_mapping, is_load=False, **_):
        for layer, cache in zip(memory.tensor.view(len(kvcaches), -1), kvcaches, strict=True):
            copy_blocks(layer, cache, slot_mapping[start:end], is_load)

    def to_gpu(self, *chunk, **arguments):
        self.from_gpu(*chunk, is_load=True, **arguments)


class PagedLayers(lmcache_rig.LayerByLayer):
    def batched_from_gpu(self, layers, starts, ends, kvcaches, slot_mapping, **_):
        for objects, cache in zip(layers, kvcaches, strict=True):
            for memory, start, end in zip(objects, starts, ends, strict=True):
                copy_blocks(memory.tensor, cache, slot_mapping[start:end], is_load=False)
            yield
        yield

    def batched_to_gpu(self, starts, ends, kvcaches, slot_mapping, **_):
        for cache in kvcaches:
            for memory, start, end in zip((yield), starts, ends, strict=True):
                copy_blocks(memory.tensor, cache, slot_mapping[start:end], is_load=True)
        yield
        yield


def stop_all_but_sockets(manager):
    """LMCache closes its ZeroMQ sockets under the threads that read them, which can abort the process."""
    if manager._health_monitor:
        manager._health_monitor.stop()
    if manager.lmcache_engine:
        lmcache_rig.in_process("cache_engine:LMCacheEngineBuilder").destroy("vllm-instance")
    if type(manager.lookup_client).__name__ == "KVSidecarLookupClient":
        manager.lookup_client.close()


@contextlib.contextmanager
def with_backend(model, sidecar, changes=None, role="kv_both", **options):
    """`changes` are to LMCache's configuration."""
    config = lmcache_rig.configure(chunk_size=CHUNK, save_unfull_chunk=False, **changes or {})
    transfer = {
        "kv_connector": "KVSidecarLMCacheConnector",
        "kv_connector_module_path": "kvsidecar.engines.lmcache.connector",
        "kv_role": role,
    }

    def make_copier(config, metadata, *_, **__):
        return PagedLayers(metadata) if config.use_layerwise else PagedChunks()

    start_method = multiprocessing.get_start_method()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
        patch.setenv("KVSIDECAR_TIMEOUT", "5")
        # LMCache reads its configuration file once in a process, and keeps the result here.
        utils = importlib.import_module(f"{lmcache_rig.IN_PROCESS}.integration.vllm.utils")
        patch.setattr(utils, "_config_instance", config)
        patch.setattr(f"{lmcache_rig.IN_PROCESS}.v1.gpu_connector.CreateGPUConnector", make_copier)
        patch.setattr(lmcache_rig.in_process("manager:LMCacheManager"), "stop_services", lambda manager: None)
        with vllm_engine.engine(model, sidecar, wrap=lambda _: transfer, **OPTIONS | options) as vllm:
            halves = [vllm_engine.get_kv_transfer_group(), vllm.scheduler.connector]
            managers = [half._lmcache_engine._manager for half in halves]
            backend = managers[0].lmcache_engine.storage_manager.storage_backends["MaruBackend"]
            # No step waits for the backend's puts.
            vllm.settle = lambda: backend.batched_submit_put_task([], [])[0].result()
            try:
                yield vllm
            finally:
                for manager in managers:
                    stop_all_but_sockets(manager)
    multiprocessing.set_start_method(start_method, force=True)


def rewrite_weights(vllm):
    """With no call that a connector could see."""
    model = vllm.llm.llm_engine.model_executor.driver_worker.get_model()
    with torch.inference_mode():
        model.model.embed_tokens.weight.neg_()
