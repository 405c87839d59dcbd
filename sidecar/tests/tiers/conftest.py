import pytest

from rigs import stores


@pytest.fixture
def valkey(tmp_path):
    with stores.make("valkey", tmp_path) as valkey:
        yield valkey
