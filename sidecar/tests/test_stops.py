"""A model whose audits keep failing is stopped until it is cleared."""

import pytest

from rigs.chunks import KIB, chain, store, verified

KEYS, OTHERS = chain("a", 4), chain("b", 4)


def fail_audits(client, count):
    """Returns the stopped models."""
    client._connection.tally(0, 0, count, count)
    return client.stats()["stopped_models"]


def served(client, keys):
    matches = client._match_any([(chain("absent", 4), []), (keys, [])])
    return {client.lookup(keys), matches[1].leading, verified(client, keys, KIB), len(client.view(keys))}


@pytest.mark.parametrize("changes", [{}, {"size": "32MiB", "page_size": "8KiB"}], ids=["killed", "resized"])
def test_a_stop_outlasts_the_sidecar_and_ends_with_a_clear_of_its_model(sidecar, changes):
    with sidecar.client(model="bad") as client, sidecar.client(model="good") as other:
        store(client, KEYS, KIB)
        store(other, OTHERS, KIB)
        assert (fail_audits(client, 2), served(client, KEYS)) == ([], {4})
        assert (fail_audits(client, 1), served(client, KEYS)) == (["bad"], {0})

    sidecar.restart(**changes)
    with sidecar.client(model="bad") as client, sidecar.client(model="good") as other:
        assert (served(client, KEYS), served(other, OTHERS)) == ({0}, {4})
        assert client.stats()["misses"]["stopped"] == 2
        assert other.clear("good") == 4 and client.stats()["stopped_models"] == ["bad"]
        assert client.clear("bad") == 4
        sidecar.restart()
        store(client, KEYS, KIB)
        assert (client.stats()["stopped_models"], served(client, KEYS)) == ([], {4})


def test_a_full_table_of_names_does_not_forget_a_stop(sidecar):
    with sidecar.client(model="bad") as client:
        assert fail_audits(client, 3) == ["bad"]
    with sidecar.restart().client() as client:
        for tenant in range(1100):
            store(client, chain(tenant, 1), KIB, tenant=str(tenant))
        assert client.stats()["stopped_models"] == ["bad"]
