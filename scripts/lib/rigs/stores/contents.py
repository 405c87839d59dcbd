"""Chunks that pack: made-up ones whose bytes follow from their keys, and a real model's."""

import importlib
import random
from functools import partial

from rigs import chunks
from rigs.harness import MODEL, ROOT

_FEW_VALUES = bytes(60 + value % 8 for value in range(256))
_PROMPT_TOKENS = 1024


def floats(key: bytes, size: int) -> bytes:
    """They pack as 16-bit floats do, to about 0.7: every second byte takes one of 8 values."""
    # No two pages are alike, since the pattern has twice a prime length.
    pattern = bytearray(random.Random(key).randbytes(min(size, 2 * 262_147)))
    pattern[1::2] = pattern[1::2].translate(_FEW_VALUES)
    return (bytes(pattern) * (size // len(pattern) + 1))[:size]


store = partial(chunks.store, content=floats)
verified = partial(chunks.verified, content=floats)


def real_kv(prompts: int, chunk_tokens: int) -> list[bytes]:
    """SmolLM2's KV in bfloat16, layer by layer in each chunk, for prompts of 1,024 tokens of the licence."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokens = tokenizer((ROOT / "LICENSE").read_text(), return_tensors="pt").input_ids
    payloads = []
    for prompt in range(prompts):
        start = prompt * (tokens.shape[1] - _PROMPT_TOKENS) // prompts
        with torch.no_grad():
            cache = model.model(tokens[:, start : start + _PROMPT_TOKENS], use_cache=True).past_key_values
        halves = [half[0].transpose(0, 1) for layer in cache.layers for half in (layer.keys, layer.values)]
        for chunk in torch.stack(halves).split(chunk_tokens, dim=1):
            payloads.append(chunk.contiguous().view(torch.uint8).numpy().tobytes())
    return payloads
