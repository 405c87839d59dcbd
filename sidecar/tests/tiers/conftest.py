import signal

import pytest

from rigs import stores
from rigs.tiered import REMOTES, start_with


@pytest.fixture
def valkey(tmp_path):
    with stores.make("valkey", tmp_path) as valkey:
        yield valkey


@pytest.fixture(scope="module", params=["disk", *REMOTES])
def rig(request, tmp_path_factory):
    """Each kind of tier in turn."""
    with stores.make(request.param, tmp_path_factory.mktemp(request.param)) as rig:
        yield rig


@pytest.fixture
def pod(rig, make_sidecar):
    """Each call ends the last sidecar, and starts one with an empty pool."""
    started = []

    def start(**settings):
        if started:
            assert started[-1].stop(signal.SIGTERM) == 0
        started.append(start_with(make_sidecar(page_size="4KiB"), rig.url(), **settings))
        return started[-1]

    return start
