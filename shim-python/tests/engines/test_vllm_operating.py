"""`preload` and `explain` with `vllm serve`, as an operator would use them."""

import contextlib
import re
import subprocess

import pytest

from rigs import stores
from rigs.chunks import MIB
from rigs.harness import BINARY, ROOT, Sidecar, eventually
from rigs.tiered import empty_pool, holds_nothing, link_to, start_with, tier
from rigs.vllm_server import CONNECTOR, launch, long_prompt

# It has room for six chunks, of which three can be kept.
POOL, CHUNK = 37 * MIB, 128
HANDBOOK = " ".join((ROOT / "LICENSE").read_text().split()[:230]).replace(". ", ".\n")


@contextlib.contextmanager
def pod(url, log):
    """The engine ends with SIGKILL."""
    with Sidecar(size=POOL) as sidecar:
        start_with(sidecar, url)
        transfer = CONNECTOR | {
            "kv_connector_extra_config": {"socket": sidecar.socket, "audit": 0, "timeout": 10}
        }
        flags = ["--max-model-len", "1024", "--kv-cache-memory-bytes", str(1 << 28)]
        with launch(transfer, log, flags, VLLM_SERVER_DEV_MODE="1") as engine:
            engine.wait_until_ready()
            yield sidecar, engine


def preload(engine, *arguments):
    command = [BINARY, "preload", "--url", f"127.0.0.1:{engine.port}", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def ask_the_handbook(sidecar, engine, name):
    """Returns the answer, the tokens from the pool, and the tokens from the tiers."""
    engine.reset_own_cache()
    messages = [{"role": "system", "content": HANDBOOK}, {"role": "user", "content": "Who may copy it?"}]
    reply = engine.post("chat/completions", {"messages": messages, "max_tokens": 4, "temperature": 0}, name)
    explanation = sidecar.explain(name)
    assert sidecar.explain(reply["id"])["id"] == name
    assert explanation["pool_tokens"] == reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], explanation["pool_tokens"], explanation["tier_tokens"]


def flood(engine, chunks, seed):
    for number in range(chunks // 3):
        engine.complete(long_prompt(3 * CHUNK + 1, seed + number), 1)


@pytest.fixture(scope="module")
def new_pod(tmp_path_factory):
    """A pod that comes after one in which the handbook was preloaded, and what that one showed."""
    folder = tmp_path_factory.mktemp("operating")
    # As Windows saves it.
    (folder / "handbook.txt").write_bytes(HANDBOOK.replace("\n", "\r\n").encode("utf-16"))
    with stores.make("valkey", folder) as valkey:
        link, url = link_to(valkey)
        with link:
            with pod(valkey.url(), folder / "first.log") as (sidecar, engine):
                preloaded = preload(engine, "--keep", "handbook", folder / "handbook.txt")
                assert preloaded.returncode == 0, preloaded.stderr
                seen = {
                    "preloaded": preloaded.stdout,
                    "at once": ask_the_handbook(sidecar, engine, "at-once"),
                }
                flood(engine, 60, 0)
                assert sidecar.stats()["evictions"] >= 50
                seen["after a flood"] = ask_the_handbook(sidecar, engine, "after-a-flood")
                sidecar.restart()
                eventually(lambda: sidecar.stats()["clients"] == 2)
                flood(engine, 9, 100)
                seen["after a kill"] = ask_the_handbook(sidecar, engine, "after-a-kill")
                # Only the engine's description has come back from Valkey.
                assert tier(sidecar)["read_bytes"] < MIB
            with pod(url, folder / "second.log") as (sidecar, engine):
                yield sidecar, engine, link, seen


def test_a_preloaded_document_hits_whole_after_ten_pools_after_a_kill_and_from_the_pool_of_a_new_pod(new_pod):
    sidecar, engine, _, seen = new_pod
    assert seen["preloaded"].endswith('handbook.txt": 256 tokens are kept\n')
    assert sidecar.kept() == {"handbook": (2, 2)}
    answer = seen["at once"][0]
    hits = [seen["after a flood"], seen["after a kill"], ask_the_handbook(sidecar, engine, "in-a-new-pod")]
    assert hits == [(answer, 256, [])] * 3


def test_preload_says_which_documents_are_not_kept_and_why(new_pod, tmp_path):
    sidecar, engine, _, _ = new_pod
    texts = {"short": "Hello.", "past-the-cap": "the " * 600, "too-long": "a " * 2000}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    run = preload(engine, "--keep", "bad", "--as", "prompt", *(tmp_path / name for name in texts))
    short, past_the_cap, too_long, summary = run.stderr.splitlines()
    assert "shorter than one chunk" in short and "of its 512 tokens are kept" in past_the_cap
    assert "400 Bad Request" in too_long and "1024" in too_long
    assert (run.returncode, summary) == (1, "error: 3 of 3 documents are not kept whole")
    assert sidecar.stats()["kept_bytes"] <= POOL // 2


def test_explain_gives_the_true_split_and_so_do_vllms_metrics(new_pod):
    sidecar, engine, link, _ = new_pod
    for name in sidecar.kept():
        sidecar.run("release", name)
    prompt, valkey = long_prompt(300, 1000), tier(sidecar)["name"]

    def by_source():
        lines = re.findall(
            r'^vllm:prompt_tokens_cached_by_source_total{.*source="(\w+)".*} (\S+)', engine.metrics(), re.M
        )
        return {source: float(tokens) for source, tokens in lines}

    def split(name):
        """The tokens from the engine, the pool and the tiers, the computed ones, and why."""
        reply = engine.post("completions", {"prompt": prompt, "max_tokens": 1}, name)
        request = sidecar.explain(name)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert (request["prompt_tokens"], request["computed_tokens"]) == (300, 300 - cached)
        assert request["seconds"]["compute"] > 0
        assert (request["seconds"]["load"] > 0) == (cached > request["engine_tokens"])
        return [
            request[name]
            for name in ("engine_tokens", "pool_tokens", "tier_tokens", "computed_tokens", "reason")
        ]

    def leave_only_in_valkey():
        engine.reset_own_cache()
        with sidecar.client() as client:
            assert client.flush()
            empty_pool(client)
        eventually(lambda: holds_nothing(sidecar))

    assert split("miss") == [0, 0, [], 300, "never_seen"]
    before = sidecar.stats()
    assert split("miss-2") == [256, 0, [], 44, "partial_chunk"]
    after = sidecar.stats()
    changes = [after[name] - before[name] for name in ("engine_hit_tokens", "asked_tokens", "hit_tokens")]
    assert changes == [256, 0, 0] and after["misses"] == before["misses"]

    engine.reset_own_cache()
    sources = by_source()
    assert split("pool") == [0, 256, [], 44, "partial_chunk"]
    leave_only_in_valkey()
    assert split("valkey") == [0, 0, [[valkey, 256]], 44, "partial_chunk"]
    gains = {source: tokens - sources.get(source, 0) for source, tokens in by_source().items()}
    assert (gains["host"], gains["external_unspecified"]) == (256, 256)
    assert f"256  came from {valkey}" in sidecar.run("explain", "valkey")

    # The first load through a slow link is cut short, and shows how slow it is.
    link.bandwidth = MIB
    for attempt in range(5):
        leave_only_in_valkey()
        outcome = split(f"slow-{attempt}")
        assert outcome[:4] == [0, 0, [], 300]
        if outcome[4] != "tier_slow":
            break
    assert outcome[4] == "declined", tier(sidecar)
    assert [line.split()[0] for line in sidecar.run("explain", "--last", "1").splitlines()] == [
        "REQUEST",
        f"slow-{attempt}",
    ]
