"""Starts a real vLLM with a 70B model's 80 layers and blocks of 16 tokens, and sends it requests."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.request import Request

from rigs import vllm_plugin
from rigs.paced import device
from rigs.paced.device import DEVICE
from rigs.paced.steps import Steps
from rigs.vllm_server import CONNECTOR

BLOCK = 16
# A rank of a 70B model has heads of 128. Smaller ones make as many pieces, in less memory.
_LAYERS, _HEAD = 80, 8
TOKEN_BYTES = _LAYERS * 2 * _HEAD * 2
_LONGEST = 256_000
_VOCABULARY = 1000


def ours(socket: str, **settings: Any) -> dict[str, Any]:
    """No hit is audited, since that would compute it."""
    extra = {"socket": socket, "timeout": 30, "audit": 0} | settings
    return CONNECTOR | {"kv_connector_extra_config": extra}


def offloading(tokens: int, **settings: Any) -> dict[str, Any]:
    extra = {
        "spec_name": "StagedSpec",
        "spec_module_path": device.__name__,
        "cpu_bytes_to_use": tokens * TOKEN_BYTES,
    }
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra | settings,
    }


def prompt(seed: int, tokens: int) -> np.ndarray[Any, Any]:
    """An array, as vLLM's front end sends it."""
    return np.random.default_rng(seed).integers(_VOCABULARY, size=tokens, dtype=np.int32)


class Engine:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._names = map(str, itertools.count())
        self.scheduler = core.scheduler
        executor = core.model_executor
        steps = Steps(executor.driver_worker.worker.model_runner.kv_connector, self.scheduler)
        executor.execute_model, executor.sample_tokens = steps.execute_model, steps.sample_tokens

    def add(self, tokens: np.ndarray[Any, Any], answer: int = 1, **sampling: Any) -> Request:
        parameters = SamplingParams(max_tokens=answer, ignore_eos=True, detokenize=False, **sampling)
        request = Request(
            next(self._names), tokens, parameters, None, block_hasher=self._core.request_block_hasher
        )
        self._core.add_request(request)
        return request

    def step(self) -> None:
        self._core.step_fn()

    def first_token(self, tokens: np.ndarray[Any, Any]) -> tuple[float, int]:
        """The steps that a request waits for it, and the tokens that it computes."""
        start, computed = DEVICE.now, 0
        request = self.add(tokens)
        while not request.is_finished():
            self.step()
            computed = max(computed, request.num_in_flight_tokens)
        return DEVICE.now - start, computed

    def settle(self) -> None:
        """Steps until every save has ended. Requests that are running go on."""
        for _ in range(10):
            self.step()
        while self.scheduler.connector and self.scheduler.connector.has_pending_push_work():
            if self.scheduler.running:
                break
            self.step()

    def abort_all(self) -> None:
        self._core.abort_requests(list(self.scheduler.requests))
        self.settle()

    def forget(self) -> None:
        """Takes out of vLLM's own cache all that no request is using."""
        pool = self.scheduler.kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if not block.ref_cnt and block.block_hash})


@contextlib.contextmanager
def start(transfer: Mapping[str, Any] | None, cache_tokens: int) -> Iterator[Engine]:
    """`transfer` is vLLM's `kv_transfer_config`."""
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=_HEAD,
        intermediate_size=_HEAD,
        num_hidden_layers=_LAYERS,
        num_attention_heads=1,
        max_position_embeddings=_LONGEST,
    )
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", vllm_plugin.ASYNC: "1", vllm_plugin.SAMPLER: "1"}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, environment),
        patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        # No kernel runs, so it does not matter that the CPU's need longer blocks and heads.
        patch.object(CPUAttentionBackend, "get_supported_kernel_block_sizes", lambda *_: [BLOCK]),
        patch.object(CPUAttentionBackend, "supports_head_size", lambda *_: True),
    ):
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        vllm_plugin.register()
        client = LLM(
            folder,
            kv_transfer_config=transfer,
            dtype="bfloat16",
            enforce_eager=True,
            skip_tokenizer_init=True,
            block_size=BLOCK,
            max_model_len=min(_LONGEST, cache_tokens - BLOCK),
            max_num_seqs=320,
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=cache_tokens * TOKEN_BYTES,
            gpu_memory_utilization=0.05,
            distributed_executor_backend="uni",
            async_scheduling=True,
        ).llm_engine.engine_core
        try:
            if transfer and transfer["kv_connector"] == CONNECTOR["kv_connector"]:
                device.stage(get_kv_transfer_group()._worker)
            yield Engine(client.engine_core)
        finally:
            client.shutdown()
            ensure_kv_transfer_shutdown()
            cleanup_dist_env_and_memory()
