"""What the sidecar counts of lookups, and how it explains those that miss."""

import contextlib
import json
import os

from observed import IDENTITY, describe, engine, recorded
from rigs.chunks import KIB, MIB, chain, store, verified
from rigs.harness import eventually, free_port
from rigs.tiered import start_with
from wire import ask, connect


def reason(client, asked):
    before = client.stats()["misses"]
    client.lookup(asked)
    return "+".join(name for name, count in client.stats()["misses"].items() if count > before[name])


def test_each_miss_has_its_reason(make_sidecar):
    sidecar = make_sidecar(size="4MiB", page_size="4KiB", log_level="debug").start()
    with sidecar.client() as client:
        old, halves, huge = chain("old", 2), chain("halves", 1), chain("huge", 1)
        assert reason(client, old) == "never_seen"
        store(client, old, MIB)
        assert reason(client, old) == ""
        assert store(client, chain("large", 1), 4 * MIB) == 1
        assert reason(client, old) == "evicted"
        store(client, old, KIB)
        client.remove(old[1:])
        assert reason(client, old) == "cleared"
        client.clear()
        assert reason(client, old[:1]) == "cleared"
        store(client, halves, KIB, part=1, parts=2)
        assert reason(client, halves) == "rank_missing"
        assert store(client, huge, 5 * MIB) == 0
        assert reason(client, huge) == "no_room"
    assert f'key={old[0].hex()} reason="evicted"' in sidecar.log()


def test_hits_are_counted_by_model_and_tier_and_a_read_is_no_lookup(make_sidecar, tmp_path):
    url = f"file://{tmp_path}"
    sidecar = start_with(make_sidecar(size="4MiB", page_size="4KiB", eviction="lru"), f"{url}?size=64MiB")
    looked_up, read = chain("looked up", 4), chain("read", 3)
    with engine(sidecar) as client, sidecar.client(model="other") as other:
        store(client, looked_up[:3], KIB)
        store(client, read, KIB)
        assert client.flush()
        store(other, chain("large", 1), 4 * MIB)
        assert other.flush()
        assert store(client, looked_up[:1], KIB) == 1
        assert client.lookup(looked_up) == verified(client, looked_up[:3], KIB) == 3
        assert verified(client, read, KIB) == 3
        stats = recorded(sidecar)
    (traffic,) = [traffic for traffic in stats["traffic"] if traffic["model"] == "model"]
    assert (traffic["asked_chunks"], traffic["asked_tokens"], traffic["hit_tokens"]) == (4, 64, 48)
    assert traffic["sources"] == [
        {"tier": "pool", "hit_chunks": 1, "hit_tokens": 16, "read_chunks": 3},
        {"tier": url, "hit_chunks": 2, "hit_tokens": 32, "read_chunks": 3},
    ]
    assert stats["reuse"]["total_chunks"] == 4
    counts = {latency["request"]: latency["count"] for latency in stats["latencies"]}
    assert (counts["lookup"], counts["acquire"]) == (stats["lookups"], 2)


def test_a_tier_that_is_late_damaged_or_down_is_named_as_the_reason(make_sidecar, tmp_path):
    url = f"file://{tmp_path}?size=64MiB"
    late, damaged = chain("late", 1), chain("damaged", 1)
    sidecar = start_with(make_sidecar(size="4MiB", page_size="4KiB"), url)
    with sidecar.client() as client:
        store(client, damaged, 64 * KIB)
        assert client.flush()
        (path,) = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 64 * KIB]
        with path.open("r+b") as file:
            file.seek(32 * KIB)
            file.write(b"damage")
        store(client, chain("large", 1), 4 * MIB)
        assert client.flush()
        assert reason(client, damaged) == "tier_corrupt"
        with connect(sidecar) as socket:
            assert ask(socket, {"type": "Lookup", "keys": late, "wait_ms": 0})["count"] == 0
        assert client.stats()["misses"]["tier_slow"] == 1

    sidecar.restart(tier=f"valkey://127.0.0.1:{free_port()}")
    eventually(lambda: sidecar.stats()["tiers"][0]["errors"])
    with sidecar.client() as client:
        assert reason(client, late) == "tier_down"


def test_tokens_come_from_offsets_or_from_the_description(sidecar):
    asked = chain("a", 6)
    with engine(sidecar, keys_per_chunk=2) as client, connect(sidecar) as socket:
        store(client, asked[:3], KIB)
        assert reason(client, asked) == "rank_missing"
        message = {"type": "LookupRequestMsg", "lookup_id": "a", "hashes": asked[2:4], "offsets": [256, 7]}
        assert ask(socket, message)["num_hit_tokens"] == 256
    tokens = {row["model"]: (row["asked_tokens"], row["hit_tokens"]) for row in sidecar.stats()["traffic"]}
    assert tokens == {"model": (48, 16), "": (263, 256)}


def test_only_so_many_models_get_a_row(sidecar):
    for number in range(70):
        with sidecar.client(model=f"model {number}", populate=False) as client:
            client.lookup(chain("a", 1))
    traffic = sidecar.stats()["traffic"]
    assert (len(traffic), traffic[-1]["model"], traffic[-1]["lookups"]) == (65, "(other)", 6)


def mismatches(sidecar):
    return [tuple(row.values()) for row in sidecar.stats()["mismatches"]]


def test_the_field_in_which_two_engines_differ_is_named_even_after_a_restart(sidecar):
    def extra(theta, token):
        return {"config": json.dumps({"rope": {"theta": theta}, "layers": 2, "hf_token": token})}

    with contextlib.ExitStack() as stack:
        for _rank in range(2):
            stack.enter_context(engine(sidecar, extra=extra(1e4, "sesame")))
        stack.enter_context(engine(sidecar, model="another", dtype="int8"))
        assert not mismatches(sidecar) and "differ" not in sidecar.log()
        with engine(sidecar, extra=extra(5e5, "sesame too")):
            assert mismatches(sidecar) == [("model", "config.rope.theta", "10000.0", "500000.0", True)]
            assert 'field="config.rope.theta" earlier="10000.0" later="500000.0"' in sidecar.log()
            sidecar.restart()
            (again,) = eventually(lambda: mismatches(sidecar))
            assert again[1] == "config.rope.theta"
    eventually(lambda: not mismatches(sidecar))
    assert "sesame" not in sidecar.log()


def test_an_engine_that_restarts_with_another_setting_is_told_apart_from_one_that_changes(sidecar):
    with engine(sidecar, revision="r0") as client:
        describe(client, IDENTITY)
        client.lookup([])
        assert not mismatches(sidecar)
    eventually(lambda: sidecar.stats()["clients"] == 0)
    with engine(sidecar, dtype="bfloat16"):
        assert mismatches(sidecar) == [("model", "dtype", '"float16"', '"bfloat16"', False)]


def test_a_description_of_any_size_is_cut_to_the_limits(sidecar):
    def extra(last):
        return {"wide": {str(number): number for number in range(300)} | {"z": last}, "é" * 99: "\ud800" * 99}

    with engine(sidecar, extra=extra(b"1")), engine(sidecar, extra=extra(b"2")):
        ((_, field, earlier, later, _),) = mismatches(sidecar)
        assert field == "wide" and earlier != later
    with connect(sidecar) as socket:
        message = {"type": "Describe", "client": 1, "identity": bytes(32)}
        assert ask(socket, message)["code"] == "not_attached"
        assert ask(socket, message | {"fields": {"a": "x" * 129}})["code"] == "limit"
        assert ask(socket, message | {"fields": {str(n): "" for n in range(257)}})["code"] == "limit"
        assert ask(socket, message | {"keys_per_chunk": 0})["code"] == "bad_field"


def test_a_forked_child_describes_itself_too(sidecar):
    with engine(sidecar) as client:
        if (child := os.fork()) == 0:
            try:
                client.lookup(chain("a", 2))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert client.stats()["asked_tokens"] == 32
