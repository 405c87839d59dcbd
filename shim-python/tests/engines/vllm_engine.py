"""A real vLLM engine in the test's own process, where a test can step it and reach its connector."""

import contextlib
import gc
import os

from llvmlite.binding import ffi
from vllm import LLM, SamplingParams
from vllm.config import KVEventsConfig
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

from engines.vllm_router import Router
from rigs.vllm_server import CONNECTOR

# A starting engine reads the `__dict__` of every global in every module. Once numba has been imported, as
# LMCache and n-gram drafts do, one of those answers any name with a C function.
_c_function = ffi._lib_wrapper.__getattr__
ffi._lib_wrapper.__getattr__ = lambda lib, name: {} if name == "__dict__" else _c_function(lib, name)
# To keep CUDA out of this process, vLLM inspects each new architecture in another, which takes ten seconds.
registry._run_in_subprocess = lambda inspect: inspect()


class Engine:
    def __init__(self, llm, router):
        self.llm, self.router = llm, router
        self.scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def run(self, *prompts, tokens=8, **options):
        """Each prompt's new tokens and cached tokens. vLLM's own cache is emptied first."""
        self.llm.reset_prefix_cache()
        return self.run_warm(*prompts, tokens=tokens, **options)

    def run_warm(self, *prompts, tokens=8, **options):
        prompts = [prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self.llm.generate(prompts, greedy(tokens), use_tqdm=False, **options)
        return [(list(output.outputs[0].token_ids), output.num_cached_tokens) for output in outputs]

    def hit(self, prompt, **options):
        """How many tokens were cached. What the request saves is in the pool on return."""
        ((_, cached),) = self.run(prompt, **options)
        self.worker.drain()
        return cached

    def expect(self, *prompts, tokens=8, **options):
        """The new tokens with no cache at all: nothing is stored under a fresh salt."""
        salted = [{"prompt_token_ids": prompt, "cache_salt": os.urandom(8).hex()} for prompt in prompts]
        answers = self.run(*salted, tokens=tokens, **options)
        assert not any(cached for _, cached in answers)
        return [tokens for tokens, _ in answers]

    @property
    def worker(self):
        return get_kv_transfer_group()._worker


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


@contextlib.contextmanager
def engine(model, sidecar, settings=None, events=False, **options):
    """With `events`, its `router` follows its KV events."""
    transfer = CONNECTOR | {"kv_connector_extra_config": {"socket": sidecar.socket} | (settings or {})}
    defaults = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 1024}
    defaults |= {
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.05,
        "distributed_executor_backend": "uni",
    }
    endpoint = f"ipc://{sidecar.directory}/events"
    if events:
        defaults["kv_events_config"] = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint)
    saved_environment, llm, router = os.environ.copy(), None, None
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        llm = LLM(str(model), kv_transfer_config=transfer, **defaults | options)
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
