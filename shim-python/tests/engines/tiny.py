"""Small random models, whose answers depend on all of the prompt."""

import random

import safetensors.torch
import torch
import transformers

VOCABULARY = 512
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
}
# Its weights take 1.1 GiB.
LARGE = {"vocab_size": 2_300_000, "tie_word_embeddings": True}

_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 64}
HYBRIDS = {
    "mamba 2": {
        "kind": "granitemoehybrid",
        **_MAMBA2,
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "position_embedding_type": "nope",
        "attention_multiplier": 0.125,
    },
    "gated delta": {
        "kind": "qwen3_5_text",
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "windows": {"sliding_window": 160, "layer_types": ["sliding_attention", "full_attention"] * 2},
}


def model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    made = transformers.AutoModelForCausalLM.from_config(config).eval()
    # A state then remembers tokens from far back, so that a wrong one changes the answer.
    for name, weight in made.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-6)
    return made


def change_one_tensor(folder):
    weights = safetensors.torch.load_file(file := folder / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + 0.01
    safetensors.torch.save_file(weights, folder / "changed", metadata={"format": "pt"})
    (folder / "changed").replace(file)


def prompt(seed, tokens):
    return random.Random(seed).choices(range(10, VOCABULARY - 10), k=tokens)
