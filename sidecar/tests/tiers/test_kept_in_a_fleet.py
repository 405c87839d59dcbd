"""Kept prefixes reach the other pods through the tiers."""

import signal
import subprocess
import uuid

import pytest

from rigs import stores
from rigs.chunks import KIB, MIB, chain, fresh, store, turn_over, verified
from rigs.harness import BINARY, eventually
from rigs.tiered import evict_all_others, link_to, start_with, tier

SIZE = 256 * KIB


def keep(sidecar, keys, name, seconds=None, **options):
    with sidecar.client(**options) as client:
        store(client, keys, SIZE)
        assert client.keep(keys, name, seconds) == len(keys)
        assert client.flush()
    eventually(lambda: not tier(sidecar)["unsent_keeps"])


def test_a_new_pod_fetches_it_unasked_and_clear_kept_erases_it_from_the_tier(rig, pod, coding):
    if rig.url().startswith("maru"):
        pytest.skip("Maru has no notes")
    (options, settings), keys, name = coding, fresh(8), str(uuid.uuid4())
    keep(pod(options, **settings), keys, name)

    second = pod(options, **settings)
    eventually(lambda: second.kept() == {name: (8, 8)})
    with second.client() as client:
        turn_over(client, name, 8 * MIB)
        assert client.flush()
        evict_all_others(second)
        assert (client.stats()["chunks"], verified(client, keys, SIZE)) == (8, 8)
    assert tier(second)["read_chunks"] == 8

    assert second.run("clear", "--kept", name) == "removed 8 chunks\n"
    assert [rig.read(key) for key in keys] == [None] * 8


def test_running_pods_follow_a_keep_a_release_and_an_erasure(valkey, make_sidecar):
    first, second = pods = [start_with(make_sidecar(), valkey.url()) for _ in range(2)]
    with first.client() as one, second.client() as other:
        for sidecar, name in zip(pods, "ab", strict=True):
            keep(sidecar, chain(name, 4), name)
        eventually(lambda: first.kept() == second.kept() == {"a": (4, 4), "b": (4, 4)})

        second.run("release", "a")
        eventually(lambda: first.kept() == {"b": (4, 4)})
        assert verified(one, chain("a", 4), SIZE) == 4

        first.run("clear", "--kept", "b")
        eventually(lambda: second.stats()["chunks"] == 4)
        assert (other.lookup(chain("b", 4)), second.kept()) == (0, {})

        keep(second, chain("a", 4), "a")
        eventually(lambda: first.kept() == {"a": (4, 4)})


def test_a_pod_that_was_down_brings_back_no_name_and_erases_its_copy(valkey, make_sidecar):
    first, second = (start_with(make_sidecar(), valkey.url()) for _ in range(2))
    keep(second, chain("a", 4), "a")
    eventually(lambda: '"a"' in first.run("kept", "--json"))
    second.stop()
    first.run("clear", "--kept", "a")
    second.start()
    eventually(lambda: second.stats()["chunks"] == 0)
    assert second.run("kept", "--json") == first.run("kept", "--json") == "[]\n"


def test_a_pod_holds_only_what_its_engine_can_read_and_no_other_pods_conversations(valkey, make_sidecar):
    first = start_with(make_sidecar(), valkey.url())
    keep(first, chain("a", 4), "ours", model="a")
    keep(first, chain("early", 4), "early", 600, model="a")
    keep(first, chain("b", 4), "theirs", model="b")
    second = start_with(make_sidecar(), valkey.url())
    with second.client(model="a"):
        eventually(lambda: second.kept() == {"ours": (4, 4), "early": (4, 4)})
        keep(first, chain("late", 4), "late", 600, model="a")
        eventually(lambda: "late" in second.run("kept"))
        assert second.kept().keys() == {"ours", "early"}


def test_a_new_pod_fetches_it_before_the_others_lists_and_within_its_own_cap(valkey, make_sidecar):
    first = start_with(make_sidecar(), valkey.url(), warm="on")
    keep(first, chain("a", 96), "a")
    with first.client() as client:
        for _ in range(3):
            store(client, chain("popular", 128), SIZE)
            client.lookup(chain("popular", 128))
    assert first.stop(signal.SIGTERM) == 0

    link, url = link_to(valkey, bandwidth=30e6)
    with link:
        second = start_with(make_sidecar(), url, warm="on")
        # One batch of the list, an eighth of the pool, may begin before the names have come.
        warmed = eventually(lambda: (stats := second.stats())["warmed_chunks"] > 40 and stats)
        assert warmed["kept_bytes"] == 96 * SIZE

    small = start_with(make_sidecar(), valkey.url(), size="16MiB")
    eventually(lambda: small.kept() == {"a": (32, 96)})
    evict_all_others(small)
    assert small.stats()["chunks"] == 32


def test_a_store_that_has_lost_everything_gets_the_names_back(valkey, make_sidecar):
    first = start_with(make_sidecar(), valkey.url())
    keep(first, chain("a", 4), "a")
    valkey.kill()
    valkey.start()
    second = start_with(make_sidecar(), valkey.url())
    eventually(lambda: "a" in second.kept())


def test_clear_kept_fails_while_the_tier_is_down_and_can_be_asked_again(valkey, make_sidecar):
    sidecar, keys = start_with(make_sidecar(), valkey.url()), chain("a", 4)
    keep(sidecar, keys, "a")
    with stores.outage(valkey, "frozen"):
        command = [BINARY, "clear", "--kept", "a", "--socket", sidecar.socket]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 1 and "has not reached every tier" in run.stderr
        sidecar.stop()
    start_with(sidecar, valkey.url()).run("clear", "--kept", "a")
    assert [valkey.read(key) for key in keys] == [None] * 4
