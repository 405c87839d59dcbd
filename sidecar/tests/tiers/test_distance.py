"""Real Valkey and S3, through a link with delay and a cap. `scripts/bench distance` times the same."""

import concurrent.futures
import signal
import time
import uuid

import pytest

from kvsidecar import Unavailable
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.settings import Settings
from rigs import stores
from rigs.chunks import KIB, MIB, chain, store, verified
from rigs.harness import Sidecar, eventually
from rigs.tiered import holds_nothing, link_to, start_with, tier

SIZE = 32 * KIB
LONG = chain("long", 512)
SHORT = LONG[:4] + chain("short", 4)


@pytest.fixture(scope="module", params=["valkey", "s3"])
def rig(request, tmp_path_factory):
    with stores.make(request.param, tmp_path_factory.mktemp(request.param)) as rig:
        with start_with(Sidecar(page_size=SIZE), rig.url()) as sidecar, sidecar.client() as client:
            assert (store(client, LONG, SIZE), store(client, SHORT, SIZE), client.flush(120)) == (
                512,
                8,
                True,
            )
        yield rig


@pytest.fixture
def far(rig):
    link, url = link_to(rig, round_trip=0.1)
    with link:
        yield link, url


def test_a_long_chain_is_whole_and_a_silent_connection_is_replaced(far, make_sidecar):
    link, url = far
    sidecar = start_with(make_sidecar(page_size=SIZE), url, tier_deadline="60s")
    link.stall_after(4 * MIB)
    with sidecar.client(timeout=90) as client:
        assert verified(client, LONG, SIZE) == 512
    counts = tier(sidecar)
    assert link.stalls == 1 and counts["stalled_requests"] >= 1 and counts["up"]
    assert counts["latency_seconds"] >= 0.1
    eventually(lambda: holds_nothing(sidecar))


def test_a_short_lookup_gets_its_suffix_while_the_long_one_that_it_shares_with_goes_on(far, make_sidecar):
    link, url = far
    link.hold(LONG[64:])
    sidecar = start_with(make_sidecar(page_size=SIZE), url, tier_deadline="60s")
    with sidecar.client() as client, concurrent.futures.ThreadPoolExecutor() as threads:
        long = threads.submit(client.lookup, LONG, recompute_seconds=600)
        eventually(lambda: link.held_requests)
        assert verified(client, SHORT, SIZE) == 8
        assert not long.done()
        link.release()
        assert long.result() == 512


def test_chunks_that_are_removed_on_their_way_stay_removed(rig, far, make_sidecar, tmp_path):
    (link, url), keys = far, chain(uuid.uuid4(), 64)
    with start_with(make_sidecar(page_size=SIZE), rig.url()).client() as client:
        assert store(client, keys, SIZE) == 64 and client.flush()
    link.bandwidth = MIB // 4
    with stores.make("disk", tmp_path) as disk:
        sidecar = start_with(make_sidecar(page_size=SIZE), disk.url(), url)
        with sidecar.client() as client, concurrent.futures.ThreadPoolExecutor() as threads:
            lookup = threads.submit(client.lookup, keys)
            eventually(lambda: link.bytes_down > 8 * SIZE)
            assert client.remove(keys) < 64
            link.bandwidth = 100 * MIB
            assert lookup.result() == 0
            eventually(lambda: holds_nothing(sidecar) and not any(map(rig.read, keys)))
            assert (client.stats()["chunks"], client.lookup(keys), disk.files()) == (0, 0, [])


def test_a_tier_is_waited_for_past_the_timeout_if_computing_costs_more(far, make_sidecar):
    (link, url), timeout = far, 2.0
    sidecar = start_with(make_sidecar(page_size=SIZE), url, tier_deadline="10ms")
    link.hold(SHORT)
    with sidecar.client(timeout=timeout) as client, concurrent.futures.ThreadPoolExecutor() as threads:
        asked = time.monotonic()
        lookup = threads.submit(client.lookup, SHORT, recompute_seconds=1000)
        eventually(lambda: link.held_requests)
        held = 1.5 * timeout
        assert not concurrent.futures.wait([lookup], held).done
        link.release()
        assert lookup.result() == 8
        # The sidecar's wait contains the hold and lies within the call, however slow the machine is.
        assert held <= 1000 - sidecar.stats()["saved_seconds"] <= time.monotonic() - asked


def test_a_tier_is_not_read_if_computing_costs_less(far, make_sidecar):
    """The link cannot be faster than it is set to be, so a slow machine only makes loading look worse."""
    link, url = far
    link.bandwidth = MIB
    sidecar = start_with(make_sidecar(page_size=SIZE), url)
    with sidecar.client() as client:
        assert client.lookup(LONG[:64], recompute_seconds=1000) == 64
        assert 0 < tier(sidecar)["bytes_per_second"] < 2 * MIB
        link.count_round_trips(key.hex().encode() for key in SHORT)
        # Computing the rest takes half of one round trip.
        assert (client.lookup(SHORT, recompute_seconds=0.1), link.round_trips) == (4, 0)
        # The rest takes 14 s to load, and under 3 s to compute, which would pay for many round trips.
        assert client.lookup(LONG, recompute_seconds=3) == 64
        assert (client.stats()["misses"]["declined"], tier(sidecar)["read_chunks"]) == (2, 64)
        for seconds in -1, float("nan"), 1e9:
            with pytest.raises(ValueError, match="recompute_seconds: must be from 0 to 86400"):
                client.lookup(LONG, recompute_seconds=seconds)
    assert "2 loads declined" in sidecar.run("top")


@pytest.mark.parametrize("end", [signal.SIGSTOP, signal.SIGKILL])
def test_a_lookup_that_would_wait_for_an_hour_notices_a_dead_sidecar(far, make_sidecar, end):
    link, url = far
    link.bandwidth = 100 * KIB
    sidecar = start_with(make_sidecar(page_size=SIZE), url)
    with sidecar.client(timeout=2.0) as client, concurrent.futures.ThreadPoolExecutor() as threads:
        lookup = threads.submit(client.lookup, LONG, recompute_seconds=3600)
        eventually(lambda: sidecar.stats()["waiting_lookups"] == 1)
        sidecar.send(end)
        assert isinstance(lookup.exception(30), Unavailable)


def test_scattered_chunks_are_found_by_one_request_to_the_sidecar(far, make_sidecar):
    sidecar = start_with(make_sidecar(page_size=SIZE), far[1])
    keys = chain("absent", 40)
    keys[7], keys[30] = LONG[3], LONG[9]
    with EngineClient("m", Settings(socket=sidecar.socket, timeout=10.0)) as client:
        assert [(position, view.nbytes) for position, view in client.view_each(keys, None)] == [
            (7, SIZE),
            (30, SIZE),
        ]
    assert (tier(sidecar)["read_chunks"], sidecar.stats()["lookups"]) == (2, 1)
