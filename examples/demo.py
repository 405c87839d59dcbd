"""A model answers about a long text, its process ends, and a new one answers from the sidecar's cache.

It needs torch, transformers, the kvsidecar package, and the `kvsidecar` command on the PATH.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import kvsidecar

NEW_TOKENS = 32
# For both engine processes. On a CPU, transformers otherwise spends half of a hit's time faulting in the
# memory of temporary tensors that malloc has just given back.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "THP_MEM_ALLOC_ENABLE": "1",
}


@dataclass
class Run:
    answer: str
    prompt_tokens: int
    restored_tokens: int
    saved_tokens: int
    seconds_to_first_token: float
    kv_digest: str
    """Of the KV of the prompt's whole chunks, as the engine had it before it saved or after it restored."""


class Stopwatch:
    """`generate` hands its streamer the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def engine(name: str, prompt: str, socket: str) -> Run:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from kvsidecar.engines.transformers import PrefixCache

    device, chunk = "cuda" if torch.cuda.is_available() else "cpu", 32
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype="auto" if device == "cuda" else torch.float32
    ).to(device)
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    input_ids = inputs["input_ids"].to(device)
    length, room = (
        input_ids.shape[1],
        getattr(model.config, "max_position_embeddings", sys.maxsize) - NEW_TOKENS,
    )
    if not chunk < length <= room:
        raise ValueError(
            f"the prompt has {length} tokens, and must have from {chunk + 1} to {room}: see --prompt-file"
        )
    cache = PrefixCache(model, socket=socket, chunk_tokens=chunk)

    def generate(ids: torch.Tensor, **options: object) -> torch.Tensor:
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)

    # A process's first call loads code. As in a server, that is done before any request is timed.
    generate(input_ids[:, :chunk], max_new_tokens=2)

    watch = Stopwatch()
    past = cache.restore(input_ids)
    restored = past.get_seq_length()
    output = generate(input_ids, past_key_values=past, max_new_tokens=NEW_TOKENS, streamer=watch)
    saved = cache.save(output, past)

    digest = hashlib.sha256()
    for tensor in (tensor for layer in past.layers for tensor in (layer.keys, layer.values)):
        digest.update(
            tensor[:, :, : (length - 1) // chunk * chunk].contiguous().cpu().view(torch.uint8).numpy()
        )
    answer = tokenizer.decode(output[0, length:], skip_special_tokens=True).strip()
    return Run(answer, length, restored, saved, watch.times[2] - watch.times[0], digest.hexdigest())


def lighthouse_log(days: int = 126) -> str:
    rng = random.Random(0)
    weather = ["calm", "foggy", "stormy", "cold and clear", "wet and windy"]
    cargo = ["timber", "salt", "wool", "coal", "oranges", "rope", "tea"]
    entries = [
        f"Day {day}: The weather was {rng.choice(weather)}. "
        f"A ship carrying {rng.choice(cargo)} passed at {rng.randint(1, 11)} o'clock, "
        "and the lamp burned all night."
        for day in range(1, days + 1)
    ]
    question = "Question: According to the log, what burned all night?"
    return "\n".join(["Here is a lighthouse keeper's log.", *entries, "", question])


def ask(title: str, model: str, prompt: str, socket: str) -> Run:
    print(f"{title}...", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        run = process.submit(engine, model, prompt, socket).result()
    print(
        f"  restored {run.restored_tokens} of {run.prompt_tokens} tokens; {run.saved_tokens} are now cached"
    )
    print(f"  time to first token: {run.seconds_to_first_token:.2f} s\n  answer: {run.answer}")
    return run


def demo(model: str, prompt: str, size: str) -> bool:
    with tempfile.TemporaryDirectory(prefix="kvsidecar-demo-", dir="/dev/shm") as directory:
        socket = f"{directory}/socket"
        flags = ["--socket", socket, "--pool", f"{directory}/pool", "--size", size, "--http", "off"]
        sidecar = subprocess.Popen(["kvsidecar", "serve", *flags, "--log-level", "warn"])
        try:
            kvsidecar.Client(socket, strict=True, timeout=5).close()
            cold = ask("A first engine process reads the text", model, prompt, socket)
            warm = ask("That process has ended. A new one is asked the same", model, prompt, socket)
        finally:
            sidecar.terminate()
            sidecar.wait()
    checks = {
        "the prefix came from the cache": warm.restored_tokens > 0,
        "its KV is bit-equal to what was saved": warm.kv_digest == cold.kv_digest,
        "the answers are the same": warm.answer == cold.answer,
    }
    print(
        f"The first token came {cold.seconds_to_first_token / warm.seconds_to_first_token:.0f} times sooner."
    )
    for check, holds in checks.items():
        print(f"  {check}: {'yes' if holds else 'NO'}")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt-file", type=Path, help="a long UTF-8 text that ends with a question")
    parser.add_argument("--size", default="1GiB", help="the pool's size (default 1GiB)")
    options = parser.parse_args()
    os.environ.update(ALLOCATOR | os.environ)
    try:
        prompt = options.prompt_file.read_text("utf-8-sig") if options.prompt_file else lighthouse_log()
        sys.exit(not demo(options.model, prompt, options.size))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
