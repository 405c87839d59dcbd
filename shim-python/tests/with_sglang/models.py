"""Tiny randomly initialised models."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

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
    """Returns the token that stands for an image."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        MODEL, extra_special_tokens={"image_token": "<image>"}
    )
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=8, **vision),
        text_config=transformers.LlamaConfig(**_COMMON | {"vocab_size": len(tokenizer)}),
        image_token_id=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(directory)
    # SGLang knows the encoder's weights by their earlier names.
    file = Path(directory) / "model.safetensors"
    renamed = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): tensor
        for name, tensor in load_file(file).items()
    }
    save_file(renamed, file)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, **options).save_pretrained(directory)
    return tokenizer.image_token_id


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
