"""A tiny random model, and as a program a real vLLM that completes each prompt on its standard input."""

import json
import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM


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


def main(model, port):
    # vLLM logs to the standard output.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig

    engine = LLM(
        model,
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=32 << 20,
        gpu_memory_utilization=0.1,
        kv_transfer_config=KVTransferConfig(
            kv_connector="LMCacheMPConnector",
            kv_connector_module_path="lmcache.integration.vllm.lmcache_mp_connector",
            kv_role="kv_both",
            kv_connector_extra_config={
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": int(port),
                "lmcache.mp.heartbeat_interval": 1.0,
            },
        ),
    )
    greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, detokenize=False)
    for line in sys.stdin:
        (result,) = engine.generate({"prompt_token_ids": json.loads(line)}, greedy, use_tqdm=False)
        print(json.dumps([result.num_cached_tokens, list(result.outputs[0].token_ids)]), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
