"""What is particular to Maru. The tests of shares need a running one that nothing else is using."""

import concurrent.futures
import signal
import uuid

import pytest

from remotes import assert_refused
from rigs.chunks import KIB, MIB, chain, store, turn_over, verified
from rigs.harness import eventually, free_port
from rigs.stores.maru import Rig
from rigs.tiered import REMOTES, start_with, tier


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("127.0.0.1:1", "?size=16GiB"),
        ("?size=1GiB", "maru://HOST:PORT"),
        ("127.0.0.1:1?size=1GiB&resource_manager=9850", "bad option resource_manager"),
    ],
)
def test_a_bad_url_is_refused_with_advice(rest, reason, make_sidecar):
    assert_refused(make_sidecar, f"maru://{rest}", reason)


def test_the_pool_serves_without_a_server_and_the_tier_says_why(make_sidecar):
    sidecar = make_sidecar(tier=f"maru://127.0.0.1:{free_port()}?size=1GiB").start()
    keys = chain("pool", 2)
    with sidecar.client() as client:
        assert (store(client, keys, KIB), verified(client, keys, KIB)) == (2, 2)
    assert "answer" in eventually(lambda: tier(sidecar)["last_error"])
    assert not tier(sidecar)["up"]


class TestShares:
    __test__ = "maru" in REMOTES

    @pytest.fixture
    def rig(self, tmp_path):
        with Rig(tmp_path) as rig:
            yield rig

    @staticmethod
    def stored(sidecar, count):
        """Chunks that have no parents, in a known order."""
        keys = chain(uuid.uuid4(), count)
        with sidecar.client() as client:
            for key in keys:
                assert store(client, [key], MIB) == 1
                assert client.flush(), sidecar.log()
        return keys

    def test_a_share_passes_from_sidecar_to_sidecar_and_loses_its_oldest(self, rig, make_sidecar):
        url = rig.url("11MiB")
        first = start_with(make_sidecar(), url)
        keys = self.stored(first, 6)
        regions = rig.regions()
        first.stop(signal.SIGKILL)
        keys += self.stored(start_with(first, url), 6)
        assert first.stop(signal.SIGTERM) == 0
        second = start_with(make_sidecar(), url)
        keys += self.stored(second, 3)
        assert second.stop(signal.SIGTERM) == 0

        assert rig.regions() == regions
        with start_with(make_sidecar(), url).client() as client:
            assert [verified(client, [key], MIB) for key in keys] == [0] * 5 + [1] * 10

    def test_a_living_sidecar_keeps_its_share(self, rig, make_sidecar):
        one, other = (start_with(make_sidecar(), rig.url("5MiB")) for _ in range(2))
        keys = self.stored(one, 3)
        self.stored(other, 12)
        assert all(rig.read(key) for key in keys)

    def test_a_share_of_another_size_is_freed(self, rig, make_sidecar):
        sidecar = start_with(make_sidecar(), rig.url("6MiB"))
        keys, regions = self.stored(sidecar, 3), rig.regions()
        sidecar.stop()
        assert rig.read(self.stored(start_with(sidecar, rig.url("7MiB")), 1)[0])
        assert (rig.regions(), [rig.read(key) for key in keys]) == (regions, [None] * 3)

    def test_a_slot_that_is_reused_during_a_read_is_a_plain_miss(self, rig, make_sidecar):
        writer, reader = (start_with(make_sidecar(), rig.url("4MiB")) for _ in range(2))
        name, hits = uuid.uuid4(), 0
        keys = chain(name, 400)
        with writer.client() as writing, reader.client() as reading:
            with concurrent.futures.ThreadPoolExecutor() as threads:
                written = threads.submit(turn_over, writing, name, len(keys) * MIB)
                while not written.done():
                    oldest = max(0, tier(writer)["written_chunks"] - 3)
                    hits += sum(verified(reading, [key], MIB) for key in keys[oldest : oldest + 40])
            written.result()
        assert hits > 0
        assert tier(reader)["corrupt_chunks"] == 0

    def test_a_share_that_does_not_fit_stops_writes_but_not_reads(self, rig, make_sidecar):
        keys = self.stored(start_with(make_sidecar(), rig.url("8MiB")), 2)
        greedy = start_with(make_sidecar(), rig.url("100TiB"))
        with greedy.client() as client:
            assert store(client, chain(uuid.uuid4(), 1), MIB) == 1
            assert not client.flush()
            assert verified(client, keys, MIB) == 2
        assert "lower ?size=" in tier(greedy)["last_error"]
