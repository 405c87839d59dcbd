"""Restores and saves a prompt's prefix around transformers' `generate`.

cache = PrefixCache(model)
past = cache.restore(input_ids)
output = model.generate(input_ids, past_key_values=past)
cache.save(output, past)
"""

from kvsidecar.engines.transformers._cache import PrefixCache

__all__ = ["PrefixCache"]
