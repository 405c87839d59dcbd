"""One launch of SGLang, for a host."""

import os

from kvsidecar.engines._layer.prefill import PrefillRate
from kvsidecar.engines.sglang._requests import Requests
from sharing.hosts import wait_for_the_family
from with_sglang import cpu

# The ranks are forked from this process.
_admit = Requests.admit
Requests.admit = lambda *arguments: wait_for_the_family() or _admit(*arguments)
PrefillRate.seconds = lambda rate, tokens: 600.0


def launch(
    model, socket, prompts, ranks=1, cold=False, salt=None, connector="linker", tokens=8, audit=0, **options
):
    options = (
        {"page_size": 64, "tp_size": ranks}
        | cpu.connector(connector, audit=audit, socket=socket, timeout=5)
        | options
    )
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}

    def generate(prompt, salt):
        reply = engine.call("generate", input_ids=prompt, sampling_params=sampling, cache_salt=salt)
        engine.flush()
        return reply["output_ids"], reply["meta_info"]["cached_tokens"]

    answers = []
    with cpu.Engine(model_path=model, **options) as engine:
        for prompt in prompts:
            new, cached = generate(prompt, salt)
            expected, unwanted = generate(prompt, os.urandom(8).hex()) if cold and cached else (None, 0)
            assert not unwanted
            answers.append((new, cached, expected))
    return answers
