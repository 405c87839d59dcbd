import contextlib
import sys

import pytest

from devices import stand_in


@pytest.fixture(scope="session")
def panel(tmp_path_factory):
    return stand_in.load(stand_in.build(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def stream():
    return stand_in.Stream()


@pytest.fixture
def driver(panel, stream, monkeypatch):
    panel.reset()
    monkeypatch.setitem(sys.modules, "torch", stand_in.torch_with(stream))
    yield panel
    assert (panel.refusals, panel.broken_captures) == (0, 0)


@pytest.fixture
def connect(driver):
    """Makes clients for the device. Whatever hangs is let go before they are closed."""
    with contextlib.ExitStack() as clients:
        yield lambda sidecar, **options: clients.enter_context(sidecar.client(**{"cuda_device": 0} | options))
        driver.capturing = driver.saves_hang = driver.loads_hang = 0
        driver.registration_hangs_after = -1
