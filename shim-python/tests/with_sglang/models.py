"""Tiny randomly initialised models."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from engines import tiny
from rigs.harness import MODEL

VOCABULARY = 512
PAGE = 16
WINDOW = 32
# Of the kind "mha": layers, K and V, heads, their size, and bytes for each value.
PAGE_BYTES = PAGE * 4 * 2 * 2 * 32 * 4

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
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
            "original_max_position_embeddings": 2048,
        },
    ),
    "moe": lambda: transformers.Qwen3MoeConfig(
        **_COMMON,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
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


def save_vision_model(directory):
    """Returns the tokens of a prompt with one image."""
    marks = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    marks |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, extra_special_tokens=marks)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2VLConfig(
        text_config=_COMMON
        | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "in_chans": 3},
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(directory)
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, tokenizer, videos).save_pretrained(directory)
    words = " one two three four" * (PAGE // 2)
    return tokenizer.encode(f"{words}<|vision_start|><|image_pad|><|vision_end|>{words}")


def save_adapter(directory, seed):
    """A LoRA adapter for the kind "mha"."""
    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for layer in range(_COMMON["num_hidden_layers"]):
        for name, rows in {"q_proj": 128, "k_proj": 64, "v_proj": 64}.items():
            prefix = f"base_model.model.model.layers.{layer}.self_attn.{name}"
            tensors[f"{prefix}.lora_A.weight"] = torch.randn(8, 128, generator=generator) / 4
            tensors[f"{prefix}.lora_B.weight"] = torch.randn(rows, 8, generator=generator) / 4
    save_file(tensors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return str(directory)


def prompt(seed, tokens=10 * PAGE + 5):
    return torch.randint(3, VOCABULARY, (tokens,), generator=torch.Generator().manual_seed(seed)).tolist()
