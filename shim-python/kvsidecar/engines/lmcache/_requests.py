"""Gives each of vLLM's requests the identity under which LMCache may load and store it.

LMCache is shown a stand-in for the request, whose salt or tags have that identity, and whose media are named
by their contents. A stand-in lasts as long as its request. After a change of the weights it is void, which
means that the request loads and stores nothing more.
"""

import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer import background, checksum
from kvsidecar.engines._layer.guard import Guard
from kvsidecar.engines._layer.lane import Lane
from kvsidecar.engines._layer.requests import named_tenant, storable_tokens
from kvsidecar.engines.lmcache._marks import TAG_PREFIX
from kvsidecar.engines.lmcache._release import RELEASE
from kvsidecar.engines.lmcache._settings import ConnectorSettings
from kvsidecar.engines.lmcache._stand_in import StandIn
from kvsidecar.engines.vllm._identity import RunningEngine
from kvsidecar.engines.vllm._media import Item

# These are among a request's configs, which LMCache sends to the workers with each load and store.
LIMIT = "lmcache.max_offload_tokens"
REFUSED = "lmcache.kvsidecar.refused"
_GENERATION = "lmcache.kvsidecar.generation"

_READERS = 4

Mark = Callable[[bytes, str | None], tuple[str | None, dict[str, str]]]
"""From an identity and the tenant to charge, a request's salt and its tags."""


@dataclass
class _Inputs:
    """What a request has in the place of tokens."""

    media: list[Item] = field(default_factory=list)
    embeddings: keys.Value = None


@dataclass
class _Tracked:
    inputs: Future[_Inputs | None]
    """None if they cannot be identified."""
    adapter: str | None = None
    stand_in: StandIn | None = None
    generation: int | None = None
    """How often the weights had changed when it was identified. None if it cannot be cached."""


class Requests:
    """Make it in the constructor of the scheduler's connector."""

    def __init__(
        self, config: VllmConfig, settings: ConnectorSettings, guard: Guard, mark: Mark, has_siblings: bool
    ) -> None:
        # An engine's tenant that cannot be used is refused now, and not with each request.
        mark(bytes(32), settings.tenant)
        self._settings = settings
        self._guard = guard
        self._mark = mark
        self._generation = 0
        self._tracked: dict[str, _Tracked] = {}
        self._lane = Lane("inputs", guard, _READERS)
        self.engine = RunningEngine(config, guard, self._follow_change, settings.fixed_weights, has_siblings)
        self._root = self._take_root()

    def show(self, request: Request) -> StandIn | None:
        """The request as LMCache is to see it, or None if vLLM must ask again."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            tracked = self._tracked[request.request_id] = _Tracked(self._start_reading(request))
        if tracked.stand_in is not None or not tracked.inputs.done():
            return tracked.stand_in
        must_ask_again = False
        with self._guard:
            if request.lora_request and not self.engine.is_doubted:
                tracked.adapter, must_ask_again = self.engine.adapter(request)
            tracked.stand_in = self._identify(request, tracked)
        if tracked.stand_in is None:
            # LMCache follows every request, so this one gets keys that nothing is stored under.
            salt, tags = self._mark(secrets.token_bytes(32), None)
            tracked.stand_in = _stand_in(request, salt, tags | {LIMIT: 0}, [])
        else:
            tracked.generation = self._generation
        return None if must_ask_again else tracked.stand_in

    def shown(self, request_id: str) -> StandIn | None:
        tracked = self._tracked.get(request_id)
        return tracked.stand_in if tracked else None

    def may_load(self, request: Request) -> bool:
        """Call it for a hit. If the workers have let the request's adapter go, they load it again."""
        tracked = self._tracked[request.request_id]
        if not self._is_current(tracked.generation):
            return False
        if request.lora_request and not self.engine.holds(request.lora_request, tracked.adapter):
            adapter = None
            with self._guard:
                adapter, _ = self.engine.adapter(request)
            if adapter != tracked.adapter:
                tracked.generation = None
        return self._is_current(tracked.generation)

    def allows(self, request_id: str, configs: dict[str, Any]) -> bool:
        """Whether a load or a store may go ahead. LMCache can put a store off until its request has ended."""
        tracked = self._tracked.get(request_id)
        if tracked is None or tracked.stand_in is None:
            return self._is_current(configs.get(_GENERATION))
        inputs = tracked.inputs.result()
        is_sound = inputs is not None and all(item.is_sound() for item in inputs.media)
        return (
            is_sound and self._is_current(tracked.generation) and self._is_current(configs.get(_GENERATION))
        )

    def forget(self, request: Request) -> None:
        self._tracked.pop(request.request_id, None)

    def close(self) -> None:
        self._lane.close()

    def _is_current(self, generation: int | None) -> bool:
        return generation == self._generation and not self.engine.is_doubted

    def _follow_change(self) -> None:
        self._generation += 1
        self._root = self._take_root()

    def _take_root(self) -> bytes:
        lmcache = f"LMCache {RELEASE.installed}"
        return keys.derive(b"", "keys", 3, lmcache, self._settings.weights_version, self.engine.fields)

    def _start_reading(self, request: Request) -> Future[_Inputs | None]:
        """Hashing a large tensor would hold up the engine's step."""
        if request.mm_features or request.prompt_embeds is not None:
            return self._lane.submit(partial(self._read, request), failed=None)
        return background.done(_Inputs())

    def _read(self, request: Request) -> _Inputs | None:
        media = self.engine.media.identify(request)
        if media is None:
            return None
        if request.prompt_embeds is None:
            return _Inputs(media)
        return _Inputs(media, [checksum.digest(request.prompt_embeds), request.prompt_is_token_ids])

    def _identify(self, request: Request, tracked: _Tracked) -> StandIn | None:
        """None if the request cannot be cached."""
        inputs = tracked.inputs.result()
        # A resumable request's tokens can be taken back.
        if inputs is None or request.resumable or self.engine.is_doubted:
            return None
        if self.engine.is_siblings(request) or (request.lora_request and tracked.adapter is None):
            return None
        given = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        # LMCache joins tags into a text, in which a caller's could pass for ours. So they go into the digest.
        own_tags = {name: str(value) for name, value in given.items() if str(name).startswith(TAG_PREFIX)}
        tenants = list(dict.fromkeys(filter(None, [self._settings.tenant, named_tenant(given)])))
        identity = keys.derive(
            self._root, tenants, tracked.adapter, request.cache_salt, own_tags, inputs.embeddings
        )
        salt, tags = self._mark(identity, tenants[0] if tenants else None)
        configs = {name: value for name, value in given.items() if _is_passed_on(str(name))}
        configs |= tags | {_GENERATION: self._generation}
        if (limit := _limit(request, given)) is not None:
            configs[LIMIT] = limit
        return _stand_in(request, salt, configs, inputs.media)


def _is_passed_on(name: str) -> bool:
    return name.startswith("lmcache.") and not name.startswith((TAG_PREFIX, LIMIT, "lmcache.kvsidecar."))


def _limit(request: Request, given: dict[str, Any]) -> int | None:
    limits = [
        storable_tokens(given, request.kv_hints),
        storable_tokens({"max_offload_tokens": given.get(LIMIT)}, None),
    ]
    return min((limit for limit in limits if limit is not None), default=None)


def _stand_in(request: Request, salt: str | None, configs: dict[str, Any], media: list[Item]) -> StandIn:
    # LMCache puts a hash of an item's name in the place of its tokens, so the text before it is still shared.
    features = zip(request.mm_features or (), media, strict=False)
    return StandIn(
        request,
        cache_salt=salt,
        sampling_params=SimpleNamespace(extra_args={"kv_transfer_params": configs}),
        mm_features=[StandIn(feature, identifier=item.digest.hex()) for feature, item in features],
        # A prompt of embeddings has no tokens, without which LMCache ends the engine.
        prompt_token_ids=request.prompt_token_ids or [0] * request.num_prompt_tokens,
    )
