import signal

import pytest

from rigs import stores
from rigs.tiered import REMOTES, key_file, start_with, with_options


@pytest.fixture
def valkey(tmp_path):
    with stores.make("valkey", tmp_path) as valkey:
        yield valkey


@pytest.fixture(scope="module", params=["disk", *REMOTES])
def rig(request, tmp_path_factory):
    """Each kind of tier in turn."""
    with stores.make(request.param, tmp_path_factory.mktemp(request.param)) as rig:
        yield rig


@pytest.fixture(scope="module", params=["plain", "compressed and encrypted"])
def coding(request, tmp_path_factory):
    """The options for a tier's URL, and the settings for its sidecar."""
    if request.param == "plain":
        return {"compress": "off"}, {}
    return {"compress": "on"}, {"tier_key_file": key_file(tmp_path_factory.mktemp("keys"), "a")}


@pytest.fixture
def pod(rig, make_sidecar):
    """Each call ends the last sidecar, and starts one with an empty pool. `options` are for the URL."""
    started = []

    def start(options=None, **settings):
        if started:
            assert started[-1].stop(signal.SIGTERM) == 0
        url = with_options(rig.url(), **options) if options else rig.url()
        started.append(start_with(make_sidecar(page_size="4KiB"), url, **settings))
        return started[-1]

    return start
