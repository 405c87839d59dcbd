"""What `?write_rate=` lets through, and what the pool keeps beside a tier."""

import json
import subprocess
import time

from remotes import assert_refused
from rigs.chunks import KIB, chain, fresh, store
from rigs.harness import BINARY, eventually
from rigs.stores import contents
from rigs.tiered import start_with, tier, with_options

HEADER = 4 * KIB


def test_the_store_gets_no_more_bytes_than_the_rate_and_nothing_is_dropped_that_can_wait(
    valkey, make_sidecar
):
    rate, size, keys, start = 2_000_000, 128 * KIB, fresh(40), time.monotonic()
    sidecar = start_with(make_sidecar(), with_options(valkey.url(), write_rate="2MB/s", compress="on"))
    with sidecar.client() as client:
        assert contents.store(client, keys, size) == len(keys)
        while not client.flush(0.1):
            stored = sum(map(valkey.client.strlen, valkey.client.keys()))
            assert stored <= rate * (time.monotonic() - start) + size + HEADER
    counts = tier(sidecar)
    assert (counts["written_chunks"], counts["dropped_chunks"]) == (len(keys), 0)
    assert counts["stored_bytes"] == sum(len(valkey.read(key)) for key in keys) < counts["written_bytes"]
    assert counts["stored_bytes"] / (time.monotonic() - start) <= counts["daily_bytes"] / 86_400 < 1.1 * rate


def test_a_rate_without_its_time_is_refused(make_sidecar):
    assert_refused(make_sidecar, "valkey://127.0.0.1:1?write_rate=200MB", "such as 200MB/s")


def test_beside_a_tier_the_pool_keeps_some_agents_whole_as_replay_and_the_curve_say(
    valkey, make_sidecar, tmp_path
):
    # Each of twelve returns only after all the others, so LRU's pool would serve nothing.
    requests = [chain(number % 12, 40 + number // 120) for number in range(900)]
    sidecar = start_with(make_sidecar(size=180 * 4 * KIB, page_size="4KiB"), valkey.url())
    with sidecar.client() as client:
        for keys in requests:
            client.lookup(keys)
            assert store(client, keys, 8, optional=True) == len(keys) and client.flush()
        eventually(lambda: client.stats()["reuse"]["lookups"] == len(requests))
        stats = client.stats()
    asked, distinct = sum(map(len, requests)), len({key for keys in requests for key in keys})
    assert stats["hit_chunks"] == asked - distinct
    from_pool = stats["traffic"][0]["sources"][0]["hit_chunks"] / asked
    assert from_pool > 0.2

    trace = tmp_path / "trace.jsonl"
    trace.write_text(
        "".join(json.dumps({"hash_ids": [key.hex() for key in keys]}) + "\n" for keys in requests)
    )
    replay = subprocess.check_output([BINARY, "replay", "--json", "--with-tier", "--sizes=180", trace])
    assert abs(json.loads(replay)["sizes"][0]["hit_rate"]["learned"] - from_pool) < 0.01
    assert abs(stats["curve"][2]["hit_rate"] - from_pool) < 0.01
