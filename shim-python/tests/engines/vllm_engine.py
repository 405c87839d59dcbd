"""A real vLLM engine in the test's own process, where a test can step it and reach its connector."""

import contextlib
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm import LLM, SamplingParams
from vllm.config import KVEventsConfig
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

from engines import tiny
from engines.vllm_router import Router
from rigs import vllm_plugin
from rigs.harness import Sidecar, eventually
from rigs.vllm_server import CONNECTOR

BLOCK, CHUNK = 32, 128
BLOCK_BYTES = 4 * 2 * 2 * 64 * 4 * BLOCK
# For each of `tiny.HYBRIDS`.
OPTIONS = {
    # vLLM's CPU kernel for Mamba 2 crashes on longer steps.
    "mamba 2": {"enable_prefix_caching": True, "max_num_batched_tokens": 128},
    "gated delta": {"enable_prefix_caching": True, "dtype": "bfloat16"},
    "windows": {"max_num_batched_tokens": 200},
}

# To keep CUDA out of this process, vLLM inspects each new architecture in another, which takes ten seconds.
registry._run_in_subprocess = lambda inspect: inspect()


class Staged:
    """Stands in the place of a transfer, so that a test can hold the real one back or change its result."""

    _thread = ThreadPoolExecutor(1)

    def __init__(self, work):
        future = self._thread.submit(work)
        self.done, self.wait = future.done, future.result


def after(condition, submit):
    """Has each transfer of a worker's `_load` or `_save` start only once `condition` has returned."""

    def work(arguments):
        condition()
        return submit(*arguments).wait()

    return lambda *arguments: Staged(lambda: work(arguments))


class Engine:
    def __init__(self, llm, router):
        self.llm, self.router = llm, router
        self.scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def run(self, *prompts, tokens=8, **options):
        """Each prompt's new tokens and cached tokens. vLLM's own cache is emptied first."""
        assert self.llm.reset_prefix_cache()
        return self.run_warm(*prompts, tokens=tokens, **options)

    def run_warm(self, *prompts, tokens=8, transfer=None, **options):
        """`transfer` is the requests' `kv_transfer_params`."""
        prompts = [prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self.llm.generate(prompts, greedy(tokens, transfer), use_tqdm=False, **options)
        return [(list(output.outputs[0].token_ids), output.num_cached_tokens) for output in outputs]

    def hit(self, prompt, **options):
        """How many tokens were cached. What the request saves is in the pool on return."""
        ((_, cached),) = self.run(prompt, **options)
        self.settle()
        return cached

    def expect(self, *prompts, tokens=8, **options):
        """The new tokens with no cache at all: nothing is stored under a fresh salt."""
        salted = [{"prompt_token_ids": prompt, "cache_salt": os.urandom(8).hex()} for prompt in prompts]
        answers = self.run(*salted, tokens=tokens, **options)
        assert not any(cached for _, cached in answers)
        return [tokens for tokens, _ in answers]

    def settle(self):
        """Steps the engine for as long as its own loop would, which is until its saves have ended."""
        core = self.llm.llm_engine.engine_core
        while self.scheduler.has_requests() or core.engine_core.batch_queue:
            core.get_output()

    def change_weights(self):
        """In place, and in a row that no prompt uses."""
        self.llm.apply_model(lambda model: next(model.parameters()).data[0].add_(1))

    def record_steps(self, monkeypatch, after_each=lambda: None):
        """A list that gets each step that the scheduler plans."""
        plans, schedule = [], self.scheduler.schedule

        def recording(*arguments, **options):
            plans.append(schedule(*arguments, **options))
            after_each()
            return plans[-1]

        monkeypatch.setattr(self.scheduler, "schedule", recording)
        return plans

    def blocks_in_use(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        # One is vLLM's placeholder.
        return pool.num_gpu_blocks - pool.get_num_free_blocks() - 1

    def stats(self):
        """They take in all that the connector's halves have counted."""
        self.worker.client.stats()
        return self.scheduler.connector._client.stats()

    @property
    def is_async(self):
        return self.scheduler.vllm_config.scheduler_config.async_scheduling

    @property
    def chunk_tokens(self):
        return self.scheduler.connector._paging.chunk_tokens

    @property
    def worker(self):
        connector = get_kv_transfer_group()
        (ours,) = [one for one in getattr(connector, "_connectors", [connector]) if hasattr(one, "_worker")]
        return ours._worker


def always_load(monkeypatch):
    """A tiny model computes so fast that a busy machine's tier would rightly be declined."""
    # By name, since the released shim, which runs with this file too, has no such class.
    monkeypatch.setattr("kvsidecar.engines._layer.prefill.PrefillRate.seconds", lambda rate, tokens: 600.0)


def greedy(tokens, transfer=None):
    extra = transfer and {"kv_transfer_params": transfer}
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, extra_args=extra
    )


def cold(model, sidecar, *prompts, lora_request=None, **options):
    """Each prompt's new tokens in an engine that has no connector."""
    with engine(model, sidecar, wrap=lambda _: None, **options) as vllm:
        return [vllm.run(prompt, lora_request=lora_request)[0][0] for prompt in prompts]


@contextlib.contextmanager
def engine(model, sidecar, settings=None, events=False, role="kv_both", wrap=dict, **options):
    """With `events`, its `router` follows its KV events. `wrap` is given the connector's configuration.

    Tests count chunks, of which an engine's description would be one, so by default it has none.
    """
    settings = {"socket": sidecar.socket, "timeout": 5, "audit": 0, "share": "exact"} | (settings or {})
    settings = {name: value for name, value in settings.items() if value is not None}
    transfer = CONNECTOR | {"kv_connector_extra_config": settings}
    transfer["kv_role"] = role
    defaults = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 1024}
    defaults |= {
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.05,
        "distributed_executor_backend": "uni",
        "max_num_seqs": 8,
    }
    endpoint = f"ipc://{sidecar.directory}/events"
    if events:
        defaults["kv_events_config"] = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint)
    saved_environment, llm, router = os.environ.copy(), None, None
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", vllm_plugin.ASYNC: "1", vllm_plugin.SAMPLER: "1"}
    # vLLM calls it only once in a process, which may have been for another test.
    vllm_plugin.register()
    try:
        llm = LLM(str(model), kv_transfer_config=wrap(transfer), **defaults | options)
        router = Router(endpoint, llm.llm_engine.engine_core) if events else None
        yield Engine(llm, router)
    finally:
        if router:
            router.close()
        if llm:
            llm.llm_engine.engine_core.shutdown()
        # An engine that was refused has left its connector behind.
        ensure_kv_transfer_shutdown()
        cleanup_dist_env_and_memory()
        os.environ.clear()
        os.environ.update(saved_environment)
        gc.collect()


@pytest.fixture(scope="module", params=["synchronous", "asynchronous"])
def sidecar(request):
    """One for each kind of scheduling, which `small_engine` then has."""
    with Sidecar(size="512MiB") as sidecar:
        sidecar.scheduling = request.param
        yield sidecar.start()


@pytest.fixture(scope="module")
def small_engine(sidecar, tmp_path_factory):
    """It has 48 blocks, and steps of 200 tokens."""
    tiny.model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    options = {"block_size": BLOCK, "kv_cache_memory_bytes": 48 * BLOCK_BYTES, "max_num_batched_tokens": 200}
    is_async = sidecar.scheduling == "asynchronous"
    with engine(folder, sidecar, enable_prompt_embeds=True, async_scheduling=is_async, **options) as vllm:
        assert (type(vllm.scheduler).__name__ == "AsyncScheduler") == is_async
        yield vllm


@pytest.fixture(autouse=True)
def nothing_stays_held(sidecar, vllm):
    yield
    # If a failed test has left a request, `settle` would swallow its end and every later test wait for it.
    front = vllm.llm.llm_engine
    front.abort_request(list(front.output_processor.request_states), internal=True)
    vllm.settle()
    assert vllm.blocks_in_use() == 0
    eventually(lambda: sidecar.stats()["pins"] == sidecar.stats()["held_bytes"] == 0)
