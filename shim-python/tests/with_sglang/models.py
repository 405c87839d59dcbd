"""Tiny randomly initialised models."""

import torch
import transformers

from engines import tiny

VOCABULARY = 512
PAGE = 16
WINDOW = 32

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    # Large weights make every token of the output depend on the whole prompt.
    "initializer_range": 0.2,
}
_CONFIGS = {
    "mha": lambda: transformers.LlamaConfig(**_COMMON, num_key_value_heads=2),
    "mla": lambda: transformers.DeepseekV2Config(
        **_COMMON,
        num_key_value_heads=4,
        first_k_dense_replace=4,
        moe_layer_freq=1,
        kv_lora_rank=32,
        q_lora_rank=None,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=16,
        # The only kind that SGLang has for this model on a CPU.
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 512,
        },
    ),
    "swa": lambda: transformers.Gemma2Config(
        **_COMMON,
        num_key_value_heads=2,
        head_dim=32,
        sliding_window=WINDOW,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        hidden_act="gelu_pytorch_tanh",
        # These two make SGLang give the sliding layers a pool of their own.
        is_hybrid_swa=True,
        hybrid_layer_pattern=[1, 0, 1, 0],
    ),
}


def save_model(directory, kind="mha", seed=0):
    if kind in tiny.HYBRIDS:
        tiny.model(**tiny.HYBRIDS[kind], seed=seed).save_pretrained(directory)
        return str(directory)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(_CONFIGS[kind]()).save_pretrained(directory)
    return str(directory)


def prompt(seed, tokens=10 * PAGE + 5):
    return torch.randint(3, VOCABULARY, (tokens,), generator=torch.Generator().manual_seed(seed)).tolist()
