"""An engine that only stores, in a process of its own. It says what vLLM's own cache hits in a conversation.

The arguments are a model's folder, the sidecar's socket and the engine's options as JSON. The result goes to
a file in that folder, as vLLM prints a lot.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM

from engines import tiny
from engines.vllm_engine import engine

ANSWER = 5
SALTS = ("pool", "tier")


def clearest(model, prompt):
    """The prompt with the last token after which the answer is least near a tie.

    In bfloat16, a state that was decoded differs from one that was prefilled by enough to tip a near tie,
    also in vLLM's own cache.
    """
    candidates = torch.tensor([[*prompt[:-1], token] for token in range(10, 42)])
    options = {"max_new_tokens": ANSWER, "min_new_tokens": ANSWER, "do_sample": False}
    output = model.generate(candidates, output_logits=True, return_dict_in_generate=True, **options)
    best, second = torch.stack(output.logits).topk(2).values.unbind(-1)
    return candidates[(best - second).amin(0).argmax()].tolist()


def converse(vllm, folder, is_exact):
    """Each turn's prompt and the tokens of a cold run. Each answer crosses the end of a chunk."""
    turns, prompt = [], []
    for turn in range(3):
        prompt = prompt + tiny.prompt(turn, (2 + turn) * vllm.chunk_tokens - ANSWER // 2 - len(prompt))
        prompt = prompt if is_exact else clearest(AutoModelForCausalLM.from_pretrained(folder), prompt)
        (answer,) = vllm.expect(prompt, tokens=ANSWER)
        turns.append((prompt, answer))
        prompt = prompt + answer
    return turns


def main(folder, socket, options):
    sidecar = SimpleNamespace(socket=socket, directory=folder)
    with engine(folder, sidecar, role="kv_producer", **json.loads(options)) as vllm:
        turns = converse(vllm, folder, is_exact="bfloat16" not in options)
        first, _ = turns[0]
        vllm.run(*({"prompt_token_ids": first, "cache_salt": salt} for salt in SALTS), tokens=ANSWER)
        vllm.settle()
        vllm.run(first, tokens=ANSWER)
        own = [vllm.run_warm(prompt, tokens=ANSWER)[0][1] for prompt, _ in turns]
        vllm.settle()
    (folder / "turns").write_text(json.dumps([turns, own]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
