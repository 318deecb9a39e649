"""Seeded properties of the fused steps on each instruction set, and of bad operator arguments."""

import contextlib
import json
import random

import pytest
import torch
from support import error
from test_cache import filled_cache
from test_kernels import FORMATS

from qcompile.formats import packing, rounding
from qcompile.formats.int8 import INT8
from qcompile.kernels.interface import FLOATS
from qcompile.passes.graph import nodes
from qcompile.passes.graph.sites import Branch, Heads, Norm, Product, Scores, Stored

ops = torch.ops.qcompile


def encode(arguments):
    """As exported programs of version 1 hold a step."""
    tensors = []

    def plain(value):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if hasattr(value, "_asdict"):
            fields = {name: plain(field) for name, field in value._asdict().items()}
            return {"record": type(value).__name__, **fields}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return tensors, json.dumps(plain(arguments))


def drawn(draw, *shape, dtype=torch.float32):
    """Dense, transposed, sliced or expanded."""
    return draw.choice(
        [
            lambda: torch.randn(shape, dtype=dtype),
            lambda: torch.randn(shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1]),
            lambda: torch.randn(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)[..., 1::2],
            lambda: torch.randn(1, *shape[1:], dtype=dtype).expand(shape),
        ]
    )()


def linear_step(draw, dtype=torch.float32):
    """The operator's arguments, and the same step with float weights."""
    tokens, inputs = draw.choice([1, 3, 7, 50, 210]), draw.choice([17, 64, 100, 384])
    format = draw.choice(FORMATS)

    def products(outputs):
        weight = rounding.quantize(torch.randn(outputs, inputs) / inputs**0.5, format)
        bias = draw.choice([None, drawn(draw, outputs, dtype=draw.choice(FLOATS))])
        stored = Stored(str(format), outputs, inputs, "none")
        return (
            Product(packing.pack(weight), bias, dtype, stored),
            Product(rounding.dequantize(weight), bias, torch.float32),
        )

    def branches(outputs):
        activation = draw.choice([None, *nodes.ACTIVATIONS])
        gates = draw.choice([(None, None), products(outputs)])
        residual = draw.choice([None, drawn(draw, tokens, outputs, dtype=dtype)])
        pairs = zip(products(outputs), gates, strict=True)
        return [Branch(first, dtype, activation, gate, residual) for first, gate in pairs]

    weight, bias = (draw.choice([None, drawn(draw, inputs, dtype=dtype)]) for _ in range(2))
    norm = draw.choice([None, Norm(draw.random() < 0.5, 1e-5, dtype, weight, 0.0, bias)])
    x = drawn(draw, tokens, inputs, dtype=dtype)
    both = [branches(draw.choice([9, 64, 130])) for _ in range(draw.randint(1, 3))]
    return [(x, norm, list(side)) for side in zip(*both, strict=True)]


def attention_step(draw, dtype=torch.float32):
    batch, heads, group = (draw.randint(1, 3) for _ in range(3))
    tokens, keys = draw.choice([1, 2, 7, 60]), draw.choice([1, 15, 64, 530])
    size, value_size = (draw.choice([2, 24, 32, 64, 144]) for _ in range(2))

    def turned(count, length):
        tables = torch.randn(length, draw.choice([2, size]))
        tables = draw.choice([(), (tables.cos(), tables.sin(), draw.random() < 0.5)])
        return Heads(drawn(draw, batch, count, length, size, dtype=dtype), *tables)

    keep = drawn(draw, batch, 1, tokens, keys) > -1
    keep = keep.index_fill(-1, torch.tensor(0), True)
    scores = Scores(size**-0.5)._replace(
        **draw.choice(
            [
                {},
                {"causal": True},
                {"keep": keep},
                {"bias": drawn(draw, heads * group, tokens, keys)},
                {"causal": True, "sinks": drawn(draw, heads * group, dtype=dtype)},
                {"window": (-9, 2), "fill": draw.choice([-torch.inf, -3e38, -2.0])},
                {"window": (None, keys - tokens), "keep": keep},
                {"keep": keep, "soft_cap": 3.0, "fill": -1e4},
            ]
        )
    )
    values = Heads(drawn(draw, batch, heads, keys, value_size, dtype=dtype))
    return turned(heads * group, tokens), (turned(heads, keys), values), scores, dtype


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_fused_linear_step_matches_its_parts_in_float(dtype):
    draw = random.Random(0)
    for case in range(30):
        packed, plain = linear_step(draw, dtype)
        results = ops.fused_linear(*encode(packed))
        for result, expected in zip(results, nodes.fused_linear(*plain), strict=True):
            assert error(result, expected) < max(3e-4, 2 * torch.finfo(dtype).eps), case


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_is_close_at_every_size(activation):
    """The input is zero, so the bias is what gets activated."""
    sizes = torch.cat([torch.linspace(0, 8, 4000), torch.logspace(-30, 30, 95)])
    bias = torch.cat([sizes, -sizes, torch.tensor([torch.inf, torch.nan])])
    weight = packing.pack(rounding.quantize(torch.ones(len(bias), 32), INT8))
    layer = Product(weight, bias, torch.float32, Stored(str(INT8), len(bias), 32, "dynamic"))
    branch = Branch(layer, torch.float32, activation, None, None)
    (result,) = ops.fused_linear(*encode((torch.zeros(7, 32), None, [branch])))
    expected = nodes.ACTIVATIONS[activation](bias[:-2].double())
    assert ((result[:, :-2] - expected).abs() <= 5e-5 * bias[:-2].abs()).all()
    assert result[:, -2].isposinf().all()
    assert result[:, -1].isnan().all()


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("format", "rounding_error"), [("float", 1e-5), ("int8", 0.02)])
def test_an_attention_step_matches_torchs(dtype, format, rounding_error):
    draw = random.Random(0)
    for case in range(40):
        query, (key, value), scores, _ = attention_step(draw, dtype)
        size = draw.choice([1, 1, 1e-30, 1e30]) if dtype is not torch.float16 else 1
        keys = key, Heads(value.tensor * size)
        (result,) = ops.attention(*encode([query, keys, scores, dtype, format]))
        expected = nodes.attention(query, keys, scores, torch.float32)
        assert error(result, expected) < rounding_error + torch.finfo(dtype).eps, case


def spoiled_tensor(draw, x):
    dim = draw.randrange(max(x.dim(), 1))
    return draw.choice(
        [
            lambda: x.narrow(dim, 0, draw.choice([0, 1, x.shape[dim] // 2])).clone(),
            lambda: torch.cat([x, x], dim),
            lambda: x.select(dim, 0).clone(),
            lambda: x.unsqueeze(dim),
            lambda: x.transpose(dim, -1).contiguous().transpose(dim, -1),
            lambda: x.narrow(dim, 0, 1).clone().expand(x.shape),
            lambda: x.to(draw.choice([*FLOATS, torch.int8, torch.int32, torch.bool, torch.cfloat])),
            lambda: torch.randint(256, [x.nbytes], dtype=torch.uint8).view(x.dtype).view(x.shape),
            lambda: x.to("meta"),
            lambda: x.to_sparse(),
        ]
    )()


def spoiled(draw, value):
    """A copy with one part changed, even within JSON."""
    if isinstance(value, torch.Tensor):
        return spoiled_tensor(draw, value)
    if isinstance(value, str) and value.startswith("["):
        return json.dumps(spoiled(draw, json.loads(value)))
    if isinstance(value, dict):
        return value | {(key := draw.choice(list(value))): spoiled(draw, value[key])}
    if isinstance(value, list | tuple) and value:
        place = draw.randrange(len(value))
        return [*value[:place], spoiled(draw, value[place]), *value[place + 1 :]]
    if isinstance(value, str):
        return draw.choice(["", "none", "int8", *map(str, FORMATS), "uint4,0,float32,ordered_0"])
    return draw.choice([None, True, False, -1, 0, 1, 2, 33, 4097, 2**60, torch.nan])


def valid_calls(draw):
    cache, x = filled_cache(draw.choice([torch.int8, torch.bfloat16])), torch.randn(2, 2, 9, 32)
    (rows, _, [branch, *_]), _ = steps = linear_step(draw)
    weight, bias, _, stored = branch.product
    return {
        ops.cache_append: [*cache, x, x],
        ops.cache_read: [*cache, 700, torch.float32],
        ops.paged_attention: [x[:, :, : draw.choice([1, 9])], *cache],
        ops.quantized_linear: [rows, weight, bias, *stored],
        ops.dequantize: [weight, torch.tensor([0, 8]), *stored[:3]],
        ops.fused_linear: encode(steps[0]),
        ops.attention: encode([*attention_step(draw), "int8"]),
    }


@pytest.mark.parametrize("seed", range(12))
def test_no_bad_argument_ends_the_process(seed):
    """Under `make test-sanitizers`, reading out of bounds ends it too."""
    draw, refused = random.Random(seed), set()
    torch.manual_seed(seed)
    for operator, arguments in valid_calls(draw).items():
        operator(*arguments)
        for _ in range(60):
            bad = arguments
            with contextlib.suppress(RuntimeError, IndexError):
                bad = spoiled(draw, arguments)
            try:
                operator(*bad)
            except (ValueError, IndexError, TypeError, AttributeError, RuntimeError):
                refused.add(operator)
    assert len(refused) == 7


def test_too_many_keys_are_an_error_on_any_number_of_threads():
    """Their partial sums would need more memory than an address space has."""
    query, threads = Heads(torch.randn(512).expand(1, 2**14, 1, 512)), torch.get_num_threads()
    for count in (3, threads):
        torch.set_num_threads(count)
        for length, expected in ((2**30, MemoryError), (2**32, ValueError)):
            keys = [Heads(torch.randn(512).expand(1, 2**14, length, 512))] * 2
            with pytest.raises(expected):
                ops.attention(*encode([query, keys, Scores(1), torch.float32, "int8"]))
