import contextlib

import pytest

from rigs.harness import Sidecar


@pytest.fixture
def make_sidecar():
    """Makes sidecars that are not started yet, and are removed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *directory, **settings: stack.enter_context(Sidecar(*directory, **settings))


@pytest.fixture
def sidecar(make_sidecar):
    """A running sidecar with 64 MiB in pages of 4 KiB."""
    return make_sidecar(page_size="4KiB").start()


@pytest.fixture
def client(sidecar):
    with sidecar.client() as client:
        yield client
