"""Small random models, whose answers depend on all of the prompt."""

import json
import random

import PIL.Image
import safetensors.torch
import torch
import transformers

from rigs.harness import MODEL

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


def write_adapter(folder, seed, modules=("v_proj",)):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.0.self_attn.{module}.lora_{half}.weight": torch.randn(shape)
        for module in modules
        for half, shape in [("A", (8, 128)), ("B", (128, 8))]
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def write_vision_model(folder):
    """Returns what makes a prompt with an image of one colour, from 150 tokens before it and 250 after."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        MODEL, extra_special_tokens={"image_token": "<image>"}
    )
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=8, **vision),
        text_config=transformers.LlamaConfig(**SIZES | {"vocab_size": len(tokenizer)}),
        image_token_id=tokenizer.image_token_id,
    )
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, **options).save_pretrained(folder)

    def with_image(colour, name=None):
        tokens = [*prompt(0, 150), tokenizer.image_token_id, *prompt(0, 250)]
        media = {"multi_modal_data": {"image": PIL.Image.new("RGB", (32, 32), colour)}}
        names = {"multi_modal_uuids": {"image": [name]}} if name else {}
        return {"prompt_token_ids": tokens} | media | names

    return with_image
