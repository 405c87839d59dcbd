"""Real SGLang engines on a CPU."""

import contextlib
import functools
import json
import multiprocessing
import os
import re
import signal
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import sglang
import sglang.srt.entrypoints.engine
import sglang.srt.models.registry
import torch
from sglang.kernels.ops.mamba import causal_conv1d_triton
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention.mamba import causal_conv1d, mamba
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.pool_host import common, dsa, mha, mla
from sglang.srt.mem_cache.pool_host import mamba as host_states
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)

from rigs import triton_interpreter
from rigs.harness import eventually
from with_sglang.models import PAGE

# A child that is forked after OpenMP has started its threads hangs.
torch.set_num_threads(1)
# Torch replaces its thread pool on the first use after a fork, and fails if SGLang's loading threads race to.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

STORAGE = {
    "backend_name": "kvsidecar",
    "module_path": "kvsidecar.engines.sglang",
    "class_name": "KVSidecarStorage",
}
LINKER = {"linker": "KVSidecarLinker", "linker_module_path": "kvsidecar.engines.sglang"}
CONNECTORS = {
    "hicache": {
        "enable_hierarchical_cache": True,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "page_first_direct",
        "hicache_ratio": 2,
        "hicache_write_policy": "write_through",
        "hicache_storage_prefetch_policy": "wait_complete",
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": json.dumps(STORAGE | {"prefetch_threshold": PAGE}),
    },
    "linker": {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": LINKER,
    },
}
ON_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "dtype": "float32",
    "page_size": PAGE,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "skip_tokenizer_init": True,
    "host": "127.0.0.1",
}


def connector(name, **settings):
    """An engine's options for one of `CONNECTORS`, with these settings of ours."""
    if name == "linker":
        changed = {"unified_cache_external_linker_config": LINKER | {"linker_extra_config": settings}}
    else:
        extra = STORAGE | {"prefetch_threshold": PAGE} | settings
        changed = {"hicache_storage_backend_extra_config": json.dumps(extra)}
    return CONNECTORS[name] | changed


def _to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)
    for number, layer in enumerate(src_ptrs):
        host = dst_ptrs[number // layers][:, number % layers]
        host[dst_indices // page_size, dst_indices % page_size] = layer[src_indices]


def _to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def replace_cuda_calls():
    """These are all between HiCache's host pool and the device. The linker needs none of them."""
    common._cuda_host_register = lambda *arguments: None
    torch.cpu.Stream.synchronize = lambda stream: None
    for module in (mha, mla, dsa, host_states):
        module.transfer_kv_all_layer_direct_lf_pf = _to_host
        module.transfer_kv_per_layer_direct_pf_lf = _to_device


def use_absorbed_mla():
    """SGLang prefills a cold MLA prompt in a form that only its GPU kernels have. This one is equivalent."""
    AttentionBackendRegistry.register("torch_native", lambda *arguments: AttnForwardMethod.MLA)


def read_windows_by_their_own_slots():
    """SGLang's plain backend writes a window's pool by its own slots, and reads it by the full pool's.

    Those are equal only until a prefix is restored.
    """

    def translating(attend):
        def translated(backend, query, output, keys, values, slots, *arguments, **options):
            if backend.use_sliding_window_kv_pool and options["sliding_window_size"] is not None:
                slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
            return attend(backend, query, output, keys, values, slots, *arguments, **options)

        return translated

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(TorchNativeAttnBackend, name, translating(getattr(TorchNativeAttnBackend, name)))


def run_mamba_in_tritons_interpreter():
    """SGLang binds these kernels, and keeps states at the ends of pages, only on a GPU."""
    triton_interpreter.mend()
    torch.cpu.device = contextlib.nullcontext
    torch.Tensor.pin_memory = torch.Tensor.clone
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        setattr(mamba, name, getattr(causal_conv1d, name))
        setattr(mamba, f"{name}_triton", getattr(causal_conv1d_triton, name))


def ignore_pinning():
    """SGLang's plain LoRA backend asks for pinned memory, which needs a GPU."""

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    for name in ("empty", "tensor", "zeros"):
        setattr(torch, name, unpinned(getattr(torch, name)))


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int


class Engine:
    """An engine in a process group of its own, which ends with SIGKILL."""

    def __init__(self, **options):
        self._directory = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, ON_CPU | options))
        self._process.start()
        theirs.close()

    def _serve(self, pipe, options):
        os.setsid()
        self._pipe.close()
        tempfile.tempdir = self._directory.name
        # SGLang wants a NUMA node for each rank, or else this. It only binds threads with its own kernels.
        os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"
        # The default is a TCP store, which listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self._directory.name}/ranks"
        try:
            use_absorbed_mla()
            read_windows_by_their_own_slots()
            run_mamba_in_tritons_interpreter()
            if options.get("enable_lora"):
                ignore_pinning()
            if options.get("enable_hierarchical_cache"):
                replace_cuda_calls()
            # Forked workers need not import SGLang again, which is most of the time that a start takes.
            multiprocessing.set_start_method("fork", force=True)
            with mock.patch("multiprocessing.set_start_method"):
                engine = sglang.Engine(**options)
            while True:
                method, arguments = pipe.recv()
                call = functools.partial(method, engine) if callable(method) else getattr(engine, method)
                pipe.send(call(**arguments))
        except BaseException:
            traceback.print_exc()
        finally:
            os.killpg(0, signal.SIGKILL)

    def call(self, method, **arguments):
        """`method` is the name of one of SGLang's engine, or a function that takes that engine."""
        self._pipe.send((method, arguments))
        assert self._pipe.poll(120), f"the engine did not answer {method}"
        return self._pipe.recv()

    def generate_all(self, prompts, **request):
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        replies = self.call(
            "generate", input_ids=prompts, sampling_params=sampling, return_logprob=True, **request
        )
        return [
            Answer(
                reply["output_ids"],
                [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]],
                reply["meta_info"]["cached_tokens"],
            )
            for reply in replies
        ]

    def generate(self, prompt, **request):
        return self.generate_all([prompt], **request)[0]

    def flush(self):
        """Empties SGLang's own caches, which it only does once it is idle."""
        eventually(lambda: self.call("flush_cache").success)

    def update_tensor(self, name, tensor, **options):
        assert self.call(_update_tensor, name=name, values=tensor.numpy(), **options)[0]

    def attach(self, backend, config):
        """Attaches a storage backend, which SGLang only does once it is idle."""
        eventually(lambda: self.call(_attach, backend=backend, config=config))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        engine = psutil.Process(self._process.pid)
        leftovers = [
            file for process in (engine, *engine.children(recursive=True)) for file in _shared(process)
        ]
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._directory.cleanup()
        for file in leftovers:
            file.unlink(missing_ok=True)


def _update_tensor(engine, name, values, **options):
    return engine.update_weights_from_tensor([(name, torch.from_numpy(values))], **options)


def _attach(engine, backend, config):
    attaching = engine.tokenizer_manager.attach_hicache_storage(backend, config)
    return engine.loop.run_until_complete(attaching).success


def _shared(process):
    """The files in /dev/shm that SGLang and OpenMP would remove at a clean exit."""
    yield Path(f"/dev/shm/__KMP_REGISTERED_LIB_{process.pid}_{os.getuid()}")
    with contextlib.suppress(OSError):
        yield from map(Path, re.findall(r"/dev/shm/sgl\S+", Path(f"/proc/{process.pid}/maps").read_text()))
