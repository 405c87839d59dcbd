"""Draft models whose KV at a position depends on the token after it."""

import os

import pytest
import safetensors.torch
import torch

from engines import tiny
from engines.vllm_engine import OPTIONS, engine, greedy

PROMPT = tiny.prompt(0, 300)


def with_eagle(folder):
    """A model of one layer, and a draft that is that layer again, so that most of its tokens are accepted."""
    model = tiny.model(num_hidden_layers=1)
    embeddings = model.model.embed_tokens.weight.data
    # The draft has no norm before its layer.
    embeddings /= embeddings.square().mean(1, keepdim=True).sqrt()
    model.save_pretrained(folder / "model")
    model.config.save_pretrained(folder / "draft")
    weights = {name: one for name, one in model.model.state_dict().items() if "layers" in name}
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = torch.eye(128, 256) + 0.002 * torch.randn(128, 256)
    safetensors.torch.save_file(weights, folder / "draft/model.safetensors")
    return {
        "speculative_config": {"method": "eagle", "model": str(folder / "draft"), "num_speculative_tokens": 3}
    }


def with_mtp(folder):
    """A gated-delta hybrid with a random layer for predicting further tokens."""
    tiny.model(**tiny.HYBRIDS["gated delta"], mtp_num_hidden_layers=1).save_pretrained(folder / "model")
    weights = safetensors.torch.load_file(file := folder / "model/model.safetensors")
    for name in [name for name in weights if "layers.3." in name]:
        weights[f"mtp.layers.0.{name.split('layers.3.')[1]}"] = weights[name].clone()
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    weights |= {f"mtp.{name}.weight": torch.zeros(128) for name in norms} | {
        "mtp.fc.weight": torch.eye(128, 256)
    }
    safetensors.torch.save_file(weights, file, metadata={"format": "pt"})
    return OPTIONS["gated delta"] | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


def steps(vllm, prompt):
    """The tokens of each step, which tell how many drafts it accepted, and the cached tokens."""
    core, outputs = vllm.llm.llm_engine, []
    core.add_request("request", {"prompt_token_ids": prompt}, greedy(16))
    while core.has_unfinished_requests():
        outputs += [(list(one.outputs[0].token_ids), one.num_cached_tokens) for one in core.step()]
    vllm.settle()
    return [tokens for tokens, _ in outputs], outputs[-1][1]


# vLLM drafts for a hybrid with a Triton kernel, which its builds without Triton cannot run.
@pytest.mark.parametrize("make", [with_eagle, with_mtp] if os.getenv("TRITON_INTERPRET") else [with_eagle])
def test_a_hit_gives_the_tokens_and_the_acceptance_of_a_hit_in_vllms_own_cache(sidecar, tmp_path, make):
    options = make(tmp_path) | {"async_scheduling": False}
    # It parts from the other just after the second chunk, whose draft KV is then another.
    parted = [*PROMPT[:256], 7, *PROMPT[257:]]
    with engine(tmp_path / "model", sidecar, role="kv_producer", **options) as vllm:
        steps(vllm, PROMPT)
        own, own_hit = steps(vllm, PROMPT)
    assert own_hit and (len(own) < 12 or make is with_mtp)
    with engine(tmp_path / "model", sidecar, **options) as vllm:
        ours, hit = steps(vllm, PROMPT)
        assert ours == own and hit >= own_hit
        assert vllm.hit(parted, tokens=1) <= 128
    with engine(tmp_path / "model", sidecar, {"audit": 1}, **options) as vllm:
        vllm.hit(PROMPT, tokens=1)
        stats = vllm.stats()
        assert (stats["audits"], stats["audit_mismatches"], stats["engine_errors"]) == (1, 0, 0)
