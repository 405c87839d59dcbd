"""Engines with `NixlConnector` and ours in one `MultiConnector`, in each order. The hits go to a file.

It is a program of its own, since NIXL crashes if torch's Abseil is loaded before its own.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}


def hits(model, is_first):
    from engines import tiny
    from engines.vllm_engine import engine
    from rigs.harness import Sidecar

    def beside_nixl(ours):
        children = {"connectors": [ours, NIXL] if is_first else [NIXL, ours]}
        return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children}

    prompt = tiny.prompt(0, 400)
    with Sidecar() as sidecar, engine(model, sidecar.start(), wrap=beside_nixl) as vllm:
        answers = vllm.run(prompt)
        vllm.settle()
        answers += vllm.run(prompt)
        load = vllm.worker._load
        vllm.worker._load = lambda chunks: sidecar.stop() and load(chunks)
        answers += vllm.run(prompt)
        assert sidecar.process.returncode and len({tuple(tokens) for tokens, _ in answers}) == 1
    return [cached for _, cached in answers]


if __name__ == "__main__":
    (bindings,) = Path(os.environ["KVSIDECAR_DEV_NIXL"]).glob("nixl_cu12/_bindings*.so")
    ctypes.CDLL(str(bindings))
    os.environ |= {"UCX_TLS": "tcp,self", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
    model = Path(sys.argv[1])
    (model / "hits").write_text(json.dumps([hits(model, is_first) for is_first in (True, False)]))
