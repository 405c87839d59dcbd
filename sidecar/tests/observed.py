"""What the tests of statistics, metrics and `top` share."""

import contextlib
import dataclasses
import urllib.request

from kvsidecar import keys
from kvsidecar.engines._layer import description
from rigs.harness import eventually

AWKWARD = 'org/a "modèl"\\\n\r\x00\x1b]0;x\x07\x9b2J\u202e{x="1"} 2'
IDENTITY = keys.Identity("model", "r1", "float16", [2, 8, 64], 16)


def describe(client, identity, keys_per_chunk=1):
    """Its lookups count as hit tokens, where an engine would tally its loads."""
    fields = description.fields(identity)
    client._connection.describe(identity.root(), fields, identity.chunk_tokens, keys_per_chunk, False, "", [])


@contextlib.contextmanager
def engine(sidecar, keys_per_chunk=1, **changes):
    """A client that has described its identity, as an engine's does."""
    identity = dataclasses.replace(IDENTITY, **changes)
    with sidecar.client(model=identity.model) as client:
        describe(client, identity, keys_per_chunk)
        client.lookup([])
        yield client


def recorded(sidecar):
    """The statistics, once they take in every lookup so far."""
    return eventually(lambda: (stats := sidecar.stats())["reuse"]["queued_lookups"] == 0 and stats)


def scrape(sidecar):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{sidecar.settings['http']}/metrics", timeout=30) as response:
        return response.read().decode()
