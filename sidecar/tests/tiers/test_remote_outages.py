"""A remote that is frozen, killed or cut off. `scripts/bench outages` times the same."""

import uuid

import pytest

from rigs import network, stores
from rigs.chunks import MIB, chain, turn_over
from rigs.harness import eventually
from rigs.stores.contents import store, verified
from rigs.tiered import REMOTES, holds_nothing, start_with, tier, with_options


@pytest.fixture(scope="module", params=[kind for kind in REMOTES if kind != "maru"])
def rig(request, tmp_path_factory):
    with network.own_loopback(), stores.make(request.param, tmp_path_factory.mktemp(request.param)) as rig:
        yield rig


@pytest.mark.parametrize("kind", stores.OUTAGES)
def test_the_pool_serves_through_an_outage_and_the_tier_is_used_again(rig, kind, coding, make_sidecar):
    options, settings = coding
    sidecar = start_with(make_sidecar(**settings), with_options(rig.url(), **options), tier_deadline="300ms")
    other = start_with(make_sidecar(**settings), rig.url())
    before, during, lost = (chain(uuid.uuid4(), 8) for _ in range(3))
    # A strict client raises if a call takes its whole timeout.
    with sidecar.client(timeout=2.0) as client:
        assert store(client, before, MIB) == 8
        assert client.flush()

        with stores.outage(rig, kind):
            assert store(client, lost, MIB) == 8
            assert client.lookup([*before, *during]) == 8
            assert verified(client, before, MIB) == 8
            assert not client.flush(0.1)
            eventually(lambda: not tier(sidecar)["up"])
            eventually(lambda: holds_nothing(sidecar))
            turn_over(client, uuid.uuid4(), 160 * MIB)
            assert store(client, during, MIB) == 8
            assert client.lookup(during, pin="until written") == 8
            assert tier(sidecar)["errors"] > 0

        eventually(lambda: tier(sidecar)["queued_chunks"] == 0, 60)
        assert not client.flush(), "chunks were evicted before they could be written"
        assert tier(sidecar)["dropped_chunks"] >= 100
        assert client.flush()
    with other.client() as client:
        eventually(lambda: verified(client, during, MIB) == 8)
