import pytest
import torch

from kvsidecar.layout import Layer, PagedKV
from rigs.chunks import chain

BLOCKS, TOKENS, HEADS, WIDTH = 12, 16, 2, 8


def noise(shape, dtype, order=None):
    """Random bits, with the dimensions in memory in the given order."""
    order = order or range(len(shape))
    bits = torch.randint(1, 256, (*(shape[axis] for axis in order), dtype.itemsize), dtype=torch.uint8)
    return bits.view(dtype).squeeze(-1).permute([list(order).index(axis) for axis in range(len(shape))])


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def packed(order):
    """All layers in one allocation, as vLLM's [layer, block, head, token, content]."""
    return lambda dtype: [Layer([one]) for one in noise((3, BLOCKS, HEADS, TOKENS, 2 * WIDTH), dtype, order)]


def mla(dtype, width=72):
    return Layer([noise((BLOCKS, TOKENS, width), dtype)])


LAYOUTS = {
    "K and V outermost": lambda dtype: [
        Layer([noise((2, BLOCKS, TOKENS, HEADS, WIDTH), dtype)], 1) for _ in range(3)
    ],
    "K, V pair": lambda dtype: [
        Layer([noise((BLOCKS, TOKENS, HEADS, WIDTH), dtype) for _ in "kv"]) for _ in range(3)
    ],
    "MLA": lambda dtype: [mla(dtype) for _ in range(3)],
    "MLA with an indexer": lambda dtype: [
        Layer([*mla(dtype).tensors, *mla(torch.uint8, 33).tensors]),
        mla(dtype),
        mla(dtype),
    ],
    "MHA beside MLA": lambda dtype: [
        mla(dtype),
        Layer([noise((BLOCKS, 2, TOKENS, HEADS, WIDTH), dtype)]),
        mla(dtype),
    ],
    "LBHNC": packed((0, 1, 2, 3, 4)),
    "LBNHC": packed((0, 1, 3, 2, 4)),
    "LHBNC": packed((0, 2, 1, 3, 4)),
    "BLNHC": packed((1, 0, 3, 2, 4)),
    "BHLNC": packed((1, 2, 0, 3, 4)),
}


def assert_moved(source, target, moves):
    """The target's blocks are the source's as `moves` says, and all its others are still zero."""
    for layer, other in zip(source, target, strict=True):
        for given, got in zip(layer.tensors, other.tensors, strict=True):
            given, got = (bits(one).movedim(layer.block_dim, 0) for one in (given, got))
            expected = torch.zeros_like(got)
            expected[list(moves.values())] = given[list(moves)]
            assert torch.equal(got, expected)


def zeroed(layers):
    for tensor in (tensor for layer in layers for tensor in layer.tensors):
        bits(tensor).zero_()
    return layers


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_come_back_bit_equal_in_other_blocks_and_only_where_asked(client, layout, dtype):
    source, target, keys = LAYOUTS[layout](dtype), zeroed(LAYOUTS[layout](dtype)), chain("a", 2)
    assert client.put(keys, [PagedKV(source).blocks(ids) for ids in ([7, 8, 2], [0, 11, 5])]) == 2
    assert client.get_into(keys, [PagedKV(target).blocks(ids) for ids in ([-1, 3, 4], [9, 1, -1])]) == 2
    assert_moved(source, target, {8: 3, 2: 4, 0: 9, 11: 1})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_layer_loads_alone(client, layout):
    source, target, keys = (
        LAYOUTS[layout](torch.float16),
        zeroed(LAYOUTS[layout](torch.float16)),
        chain("a", 1),
    )
    client.put(keys, [PagedKV(source).blocks([5, 2])])
    kv = PagedKV(target)
    client.read(client.view(keys), [kv.blocks([0, 1], layer=1)], offset=kv.offset(1, 2))
    assert_moved(source[1:2], target[1:2], {5: 0, 2: 1})
    assert_moved(source[::2], target[::2], {})


def test_layers_are_grouped_by_shape_and_dtype_and_the_order_in_memory_is_in_the_layout():
    assert [group.layers for group in PagedKV(LAYOUTS["MHA beside MLA"](torch.float16)).groups] == [
        (0, 2),
        (1,),
    ]
    assert [group.layers for group in PagedKV([mla(torch.float16), mla(torch.bfloat16)]).groups] == [
        (0,),
        (1,),
    ]
    heads_first, tokens_first = (PagedKV(LAYOUTS[name](torch.float16)).layout for name in ("LBHNC", "LBNHC"))
    assert heads_first != tokens_first
    assert (
        PagedKV([Layer([mla(torch.float16).tensors[0][:5]])]).layout == PagedKV([mla(torch.float16)]).layout
    )


def test_a_bad_block_id_raises(client):
    kv = PagedKV([mla(torch.float16)])
    with pytest.raises(IndexError, match="block 12 is not one of 12"):
        kv.blocks([12])
    with pytest.raises(ValueError, match="skips a block"):
        client.put(chain("a", 1), [kv.blocks([0, -1])])


def test_a_tensor_is_a_buffer_in_its_logical_order(client):
    source, keys = noise((4, 5, 6), torch.bfloat16, (2, 0, 1))[1:], chain("a", 1)
    target = torch.zeros(3, 5, 6, dtype=torch.bfloat16)
    assert client.put(keys, [source]) == client.get_into(keys, [[target[:1], target[1:]]]) == 1
    assert torch.equal(bits(source), bits(target))
    with pytest.raises(TypeError, match="meta"):
        client.put(keys, [torch.empty(3, device="meta")])
