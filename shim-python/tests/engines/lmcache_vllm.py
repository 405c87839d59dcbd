"""A tiny random model, and as a program a real vLLM that completes each prompt on its standard input."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rigs import vllm_plugin


def save_tiny_model(directory):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        # Weights this large make every token depend on the whole prompt's KV.
        initializer_range=0.3,
    )
    LlamaForCausalLM(config).save_pretrained(directory)
    return str(directory)


@contextlib.contextmanager
def vllm(model, transfer, log, **environment):
    """Gives a function from a prompt to its cached tokens and its completion."""

    def complete(prompt):
        print(json.dumps(prompt), file=engine.stdin, flush=True)
        answer = engine.stdout.readline()
        assert answer, log.read_text()
        return tuple(json.loads(answer))

    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, __file__, model, json.dumps(transfer)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
            env=os.environ | {vllm_plugin.SAMPLER: "1"} | environment,
        ) as engine,
    ):
        try:
            yield complete
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(engine.pid, signal.SIGKILL)


def main(model, transfer):
    # vLLM logs to the standard output.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=32 << 20,
        gpu_memory_utilization=0.1,
        kv_transfer_config=json.loads(transfer),
    )
    greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, detokenize=False)
    for line in sys.stdin:
        (result,) = engine.generate({"prompt_token_ids": json.loads(line)}, greedy, use_tqdm=False)
        print(json.dumps([result.num_cached_tokens, list(result.outputs[0].token_ids)]), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
