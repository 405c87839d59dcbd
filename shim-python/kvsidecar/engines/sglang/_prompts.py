"""The tokens behind a lookup's page hashes, from which the keys of other kinds of writer follow."""

import threading
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from kvsidecar.engines._layer.foreign import ForeignChain, ForeignWriter
from kvsidecar.engines._layer.namespace import TokenChain


class Prompt:
    def __init__(self, tokens: Sequence[int], salt: str | None, page_tokens: int) -> None:
        self._tokens = tokens
        self._salt = salt
        self._page_tokens = page_tokens
        self._chains: dict[ForeignWriter, ForeignChain] = {}

    @cached_property
    def pages(self) -> dict[str, int]:
        """Each page's number, by its hash."""
        size = self._page_tokens
        digests = TokenChain(self._salt, size).digests(self._tokens, range(size, len(self._tokens) + 1, size))
        return {digest.hex(): page for page, digest in enumerate(digests)}

    def under(self, writer: ForeignWriter, root: bytes) -> ForeignChain:
        if writer not in self._chains:
            chain = ForeignChain(writer, root, self._salt)
            chain.extend(self._tokens, len(self._tokens))
            self._chains[writer] = chain
        return self._chains[writer]


class Prompts:
    """Those of plain text, for as long as SGLang has their requests. Each is hashed on demand."""

    def __init__(self, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._lock = threading.Lock()
        self._prompts: weakref.WeakKeyDictionary[Any, Prompt] = weakref.WeakKeyDictionary()

    def admit(self, request: Any) -> None:
        with self._lock:
            self._prompts[request] = Prompt(request.origin_input_ids, request.cache_salt, self._page_tokens)

    def find(self, page_hash: str) -> Prompt | None:
        """One that has this page."""
        with self._lock:
            prompts = list(self._prompts.values())
        return next((prompt for prompt in prompts if page_hash in prompt.pages), None)
