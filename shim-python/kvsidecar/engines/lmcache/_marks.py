"""How our connectors put a request's identity into LMCache's keys, and how our stores find it there.

An identity is a digest of all that decides a request's KV, or who may share it, beside its tokens. The name
of the tenant to charge goes with it. Keys are stored, so these forms must never change.
"""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

TAG_PREFIX = "lmcache.tag."
IDENTITY_TAG = "kvsidecar_identity"
TENANT_TAG = "kvsidecar_tenant"
CONNECTOR_ENTRY = "kvsidecar_identifies_requests"
"""The entry in vLLM's `kv_connector_extra_config` by which the backend knows of our connector."""
MODEL_SUFFIX = "##kvsidecar-3"
"""By this the L2 adapter knows of our connector. Under any other, a caller could send a salt like ours."""

_IDENTITY_DIGITS = 40
# LMCache's limit.
_SALT_LENGTH = 128


def tags(identity: bytes, tenant: str | None) -> dict[str, str]:
    """A request's entries for LMCache in the engine. They are in hex, since keys are parsed from text."""
    entries = {TAG_PREFIX + IDENTITY_TAG: identity.hex()}
    if tenant:
        entries[TAG_PREFIX + TENANT_TAG] = tenant.encode().hex()
    return entries


def tenant_of_tags(key_tags: Iterable[tuple[str, Any]] | None) -> str | None:
    return bytes.fromhex(dict(key_tags or ()).get(TENANT_TAG, "")).decode() or None


def salt(identity: bytes, tenant: str | None) -> str:
    """A request's `cache_salt` for LMCache's server, whose keys have no tags."""
    text = identity.hex()[:_IDENTITY_DIGITS] + quote(tenant or "", safe="")
    if len(text) > _SALT_LENGTH:
        room = _SALT_LENGTH - _IDENTITY_DIGITS
        raise ValueError(f"tenant: LMCache's server has room for {room} characters of it, percent-encoded")
    return text


def tenant_of_salt(text: str) -> str | None:
    return unquote(text[_IDENTITY_DIGITS:]) or None
