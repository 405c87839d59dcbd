"""Each older version of the keys is a writer that must be proved."""

import dataclasses
from collections.abc import Mapping, Sequence

from kvsidecar import keys
from kvsidecar.engines._layer.writers import Writer


class OlderWriter(Writer):
    def __init__(self, version: int, identity: keys.Identity) -> None:
        super().__init__(f"keys of version {version}")
        self.version = version
        self._root = keys.derive(identity.root(), 0)

    def root(self, tenants: Sequence[str]) -> bytes | None:
        # These keys have one name at most, which could be that of another engine's request.
        if len(tenants) > (self.version > 1):
            return None
        return self.root_for(next(iter(tenants), None))

    def root_for(self, tenant: str | None) -> bytes:
        return keys.derive(self._root, "tenant", tenant) if tenant else self._root


def of_versions(identities: Mapping[int, keys.Identity]) -> list[OlderWriter]:
    return [OlderWriter(*version) for version in sorted(identities.items(), reverse=True)]


def by_content(first: keys.Identity, weights: str, **extra: keys.Value) -> keys.Identity:
    """Version 2 is version 1 with the weights' fingerprint in the place of a name and a revision.

    `extra` replaces the other entries that have a path in them.
    """
    entries = {**first.extra, **extra, "weights": weights}
    return dataclasses.replace(first, model="", revision=None, extra=entries)


def without_paths(config: object) -> object:
    """A transformers configuration, as plain data, without the folder that it was read from."""
    if not isinstance(config, dict):
        return config
    ignored = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
    return {name: without_paths(value) for name, value in config.items() if name not in ignored}
