import dataclasses
import hashlib
import os
import struct
import subprocess
import sys
from array import array
from functools import partial

import pytest

from kvsidecar import keys

IDENTITY = keys.Identity("model", "abc", "float16", [[8, 16, 128]], 16, [1, 1], {"quantization": None})
TOKENS = list(range(40))


@pytest.mark.parametrize(
    "change",
    [
        {"model": "other"},
        {"revision": "abd"},
        {"revision": None},
        {"dtype": "bfloat16"},
        {"layout": [[16, 8, 128]]},
        {"chunk_tokens": 32},
        {"split": [2, 1]},
        {"split": [1, 2]},
        {"extra": {"quantization": "fp8"}},
    ],
    ids=str,
)
def test_every_field_of_an_identity_is_in_its_root(change):
    assert dataclasses.replace(IDENTITY, **change).root() != IDENTITY.root()


def test_values_cannot_run_into_each_other():
    pairs = [("a", "bc"), ("ab", "c"), ("x", None), (None, "x"), ("x", ""), (b"x", None), (["a", "bc"], None)]
    pairs += [(1, None), ("1", None), (True, None), (1.0, None), ({"a": "bc"}, None)]
    assert len({keys.derive(bytes(32), adapter, salt) for adapter, salt in pairs}) == len(pairs)
    with pytest.raises(TypeError, match="set"):
        keys.derive(bytes(32), {"unordered"})


def test_a_chain_has_whole_chunks_and_differs_from_the_first_change_on():
    one, other = (
        keys.chain(IDENTITY.root(), tokens, 8) for tokens in (TOKENS, [*TOKENS[:20], 0, *TOKENS[21:], 1])
    )
    assert [a == b for a, b in zip(one, other, strict=True)] == [True, True, False, False, False]


@pytest.mark.parametrize("seed", ["1", "2"])
def test_keys_are_the_same_in_every_process_and_every_release(seed):
    code = f"""
from kvsidecar.keys import *
root = {IDENTITY!r}.root()
print(chain(derive(root, "salt", {{"b": 1.5, "a": b""}}), {TOKENS}, 16)[-1].hex())
print(scoped(root, [-1], {{"lmcache.tag.b": "1", "lmcache.tag.a": "2"}})[0].hex())
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
    )
    assert output.split() == [
        "bea4b0b3cb77123af2ae6eb12b0cae5329c0e7ef179ad79944e1bb3da1957691",
        "5bab0d761eab04e1af3ca36672d1687a16409f193d2d401dbc70fe9101850ec2",
    ]


@pytest.mark.parametrize("form", [list, tuple, partial(array, "i"), partial(array, "q"), partial(array, "H")])
def test_a_long_prompt_hashes_as_its_definition_says_in_any_form(form):
    tokens, parent, expected = [token * 7919 % 50_000 for token in range(70_000)], b"root", []
    for start in range(0, 69_001, 1000):
        packed = struct.pack("<1000q", *tokens[start : start + 1000])
        parent = hashlib.sha256(b"kvsidecar/link/1" + keys.encode([parent, packed, None])).digest()
        expected.append(parent)
    assert keys.chain(b"root", form(tokens), 1000) == expected


def test_keys_that_are_derived_together_are_those_derived_one_by_one():
    items = [os.urandom(16).hex().encode() for _ in range(2000)]
    assert keys.derive_each(items, "side", 1) == [keys.derive(item, "side", 1) for item in items]
    assert keys.derive_for_each(b"root", items, None) == [keys.derive(b"root", item, None) for item in items]
    assert keys.derive_for_each(b"", items, as_text=True) == [
        keys.derive(b"", item.decode()) for item in items
    ]
