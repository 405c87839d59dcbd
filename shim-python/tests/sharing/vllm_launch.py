"""One launch of vLLM, for a host."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.v1.worker.cpu_worker import CPUWorker

from engines.vllm_engine import always_load, engine
from sharing.hosts import wait_for_the_family


def interleave_rope(model):
    """RoPE then turns neighbours, as in Llama 4. The answers are the same, and the keys in another order."""
    for layer in model.model.layers:
        attention = layer.self_attn
        rows = attention.qkv_proj.weight.data[: attention.q_size + attention.kv_size]
        rows[:] = rows.unflatten(0, (-1, 2, attention.head_dim // 2)).transpose(1, 2).flatten(0, 2).clone()
        attention.rotary_emb.is_neox_style = False


def swap_two_heads(model):
    """In the last layer alone. The answers are the same."""
    attention = model.model.layers[-1].self_attn
    assert attention.num_heads == attention.num_kv_heads
    heads = attention.qkv_proj.weight.data.unflatten(0, (3, attention.num_heads, -1))
    heads[:, [0, 1]] = heads[:, [1, 0]]
    columns = attention.o_proj.weight.data.unflatten(1, (attention.num_heads, -1))
    columns[:, [0, 1]] = columns[:, [1, 0]]


def launch(
    model,
    socket,
    prompts,
    ranks=1,
    cold=False,
    salt=None,
    quirk=None,
    environment=(),
    tokens=8,
    audit=0,
    **options,
):
    load = CPUWorker.load_model

    def load_with_quirk(worker, *arguments, **more):
        load(worker, *arguments, **more)
        globals()[quirk](worker.get_model())

    with pytest.MonkeyPatch.context() as patch:
        always_load(patch)
        # The engines of one process would share their tables of positions.
        patch.setattr("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", {})
        # The batch-invariant kernels need a GPU.
        patch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)
        if quirk:
            patch.setattr(CPUWorker, "load_model", load_with_quirk)
        if ranks > 1:
            options |= {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp"}
            environment = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        for name, value in dict(environment).items():
            patch.setenv(name, value)
        sidecar = SimpleNamespace(socket=socket, directory=Path(socket).parent)
        settings = {"share": None, "older_keys": False, "audit": audit} | options.pop("settings", {})
        with engine(model, sidecar, settings, **{"block_size": 32} | options) as vllm:
            wait_for_the_family()
            answers = []
            for prompt in prompts:
                ((new, cached),) = vllm.run({"prompt_token_ids": prompt, "cache_salt": salt}, tokens=tokens)
                vllm.settle()
                answers.append(
                    (new, cached, vllm.expect(prompt, tokens=tokens)[0] if cold and cached else None)
                )
            vllm.settle()
            half = vllm.scheduler.connector._scheduler
            half.family.report()
            assert half.client.stats()["engine_errors"] == 0
    return answers
