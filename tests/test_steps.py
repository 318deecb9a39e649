"""Torch's operators give the same results as steps, on any layout and on awkward values."""

import pytest
import torch
import torch.nn.functional as F
from support import Apply, compiled, error, programs, rewritten
from torch import nn

import qcompile

# Each gets floats of [3, 5, 300], and integers below 5 of the same shape.
OPERATIONS = {
    "arithmetic": lambda x, n: [
        x + x[0],
        2 - x,
        x * n,
        x / (n + 1),
        -x,
        x.abs(),
        x**2,
        n - n.int() * 3,
    ],
    "integers": lambda x, n: [
        (n - 3) // 2,
        n / 2,
        n * 2**40 + 1,
        (x * 9).nan_to_num(0, 0, 0).long(),
        n.bool(),
    ],
    "functions": lambda x, n: [
        f(x) for f in (torch.exp, torch.tanh, torch.sigmoid, torch.sqrt, torch.rsqrt, F.relu)
    ],
    "angles": lambda x, n: [
        f(x * scale) for f in (torch.cos, torch.sin) for scale in (1, 3e5, 1e12)
    ],
    "activations": lambda x, n: [f(x.clamp(-9, 9)) for f in (F.gelu, F.silu)],
    "piecewise activations": lambda x, n: (
        [f(x * 5) for f in (F.relu6, F.hardsigmoid, F.hardtanh, F.leaky_relu)]
        + [F.hardswish(x.clamp(-9, 9) * 5)]
    ),
    "comparisons": lambda x, n: [
        x > 0.1,
        x <= x[:1],
        x == x,
        x != x,
        (n >= 2) & ~(n == 3) | (n < 1),
        n > 1.5,
    ],
    "selections": lambda x, n: [
        torch.where(n > 1, x, 0.1),
        x.masked_fill(n == 0, -torch.inf),
        x.clamp(min=0),
        torch.maximum(x, x[0]),
        torch.minimum(n, n[0]),
    ],
    "new tensors": lambda x, n: [
        torch.arange(3, 700),
        torch.ones_like(x),
        n.new_full((2, 3), 7),
        torch.zeros(()),
        torch.arange(5, dtype=x.dtype),
    ],
    "copies": lambda x, n: [
        x.mT.contiguous(),
        x.float(),
        x.half(),
        x.mT.reshape(3, -1),
        torch.cat([x, x[:, :2]], 1),
        torch.stack([n, n + 1], -1),
        x.repeat_interleave(2, 1),
        x[:, :1].repeat(2, 1, 4, 1),
        torch.cat([x, n]),
    ],
    "lookups": lambda x, n: [
        F.embedding(n, x[0]),
        x[:, n[0, 0] - 2],
        x[n[0] // 2, n[1]],
        x.gather(1, n),
        x.index_select(2, n[0, 0]),
    ],
    "pooling": lambda x, n: [
        x.sum(1),
        x.mean(-1),
        x.amax((0, 1)),
        n.sum((1, 2)),
        (n > 2).sum(-1, keepdim=True),
        F.normalize(x, dim=-1),
    ],
    "scans": lambda x, n: [x.softmax(-1), n.cumsum(-1), (n > 2).cumsum(2, dtype=torch.int32)],
    "order": lambda x, n: [
        *n.sort(stable=True),
        x.topk(4)[0],
        x.max(-1)[0],
        n.argmax(2),
        *x.sort(stable=True, descending=True),
        torch.histc(n.float(), 5, 0, 4),
    ],
}


def awkward(dtype):
    x = torch.randn(3, 300, 10, dtype=dtype).mT[:, ::2]
    x[1, 2, 3:8] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0])
    return x


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_step_gives_torchs_result(name, dtype):
    def forward(m, token, x, n):
        return m.layer(token), OPERATIONS[name](x, n)

    model, n = Apply(forward, layer=nn.Linear(64, 64)), torch.randint(5, (3, 5, 300))
    x = awkward(dtype).contiguous() if name in ("pooling", "scans", "order") else awkward(dtype)
    _, results = compiled(model, dtype is torch.float32)(torch.randn(2, 64), x, n)
    for index, (result, expected) in enumerate(zip(results, OPERATIONS[name](x, n), strict=True)):
        torch.testing.assert_close(
            result,
            expected,
            equal_nan=True,
            check_stride=True,
            msg=lambda text, i=index: f"{i}: {text}",
        )
    (outline,) = qcompile.explain(model).outlines
    assert {*outline.before, *outline.between, *outline.after} <= {"nan_to_num", "mul"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (17, 3), (700, 9), (8, 300)])
def test_a_thin_layer_runs_in_the_program_in_float(inputs, outputs, dtype):
    layers = {"thin": nn.Linear(inputs, outputs).to(dtype), "wide": nn.Linear(64, 64)}
    model = Apply(lambda m, x, token: (m.wide(token), m.thin(x)), **layers)
    x = torch.randn(37, inputs, dtype=dtype)
    torch.testing.assert_close(
        compiled(model)(x, torch.randn(64))[1],
        model.thin(x),
        atol=2e-3 if dtype is torch.float16 else 1e-5,
        rtol=2e-3,
    )
    assert [type(step).__name__ for step in programs(model)[0].steps] == ["Linear", "FloatLinear"]


@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range_is_an_index_error(index):
    model = Apply(lambda m, x, rows: m.layer(x[rows]), layer=nn.Linear(64, 64))
    with pytest.raises(IndexError, match=f"{index} is out of bounds for a size of 5"):
        compiled(model)(torch.randn(5, 64), torch.tensor([0, index] * 300))


# Each gets the positions of the queries and of the keys, and the padding.
MASKS = {
    "causal": (lambda q, k, padding: (k <= q) & padding, True),
    "after a past": (lambda q, k, padding: k <= q + 4, True),
    "sliding": (lambda q, k, padding: (k > q - 7) & (k <= q) & padding, True),
    "both ways": (lambda q, k, padding: (q - k).abs() < 5, True),
    "some queries see nothing": (lambda q, k, padding: k < q - 3, True),
    "a fixed count of keys": (lambda q, k, padding: k < 9, False),
    "a prefix": (lambda q, k, padding: (k <= q) | (k < 9), False),
    "every other": (lambda q, k, padding: 2 * k <= q, False),
}


@pytest.mark.parametrize("lowest", [None, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_of_positions_becomes_a_window_only_if_it_is_one(name, lowest):
    def forward(m, q, k, padding):
        positions = (
            torch.arange(q.shape[2])[None, None, :, None],
            torch.arange(k.shape[2])[None, None, None],
        )
        mask = MASKS[name][0](*positions, padding[:, None, None])
        return F.scaled_dot_product_attention(
            q, k, k, mask if lowest is None else torch.where(mask, 0.0, lowest)
        )

    model = Apply(forward, unused=nn.Linear(1, 1))
    fast = qcompile.compile(model, attention_dtype="float")
    for tokens in (70, 3):
        q, k = torch.randn(2, 4, tokens, 32), torch.randn(2, 4, tokens + 20, 32)
        padding = torch.arange(tokens + 20) >= torch.tensor([[0], [2]])
        torch.testing.assert_close(fast(q, k, padding), forward(model, q, k, padding))
    (step,) = [step for step in programs(model)[0].steps if hasattr(step, "masking")]
    assert (step.masking.window is not None) == MASKS[name][1]


def test_keys_of_an_open_width_and_an_empty_batch_run():
    def forward(m, x, memory):
        query, key = (
            t.view(*t.shape[:2], t.shape[2] // 32, 32).transpose(1, 2) for t in (m.query(x), memory)
        )
        return F.scaled_dot_product_attention(query, key, key)

    model = qcompile.compile(Apply(forward, query=nn.Linear(128, 128)))
    inputs = torch.randn(2, 9, 128), torch.randn(2, 7, 128)
    assert 0 < error(model(*inputs), forward(model, *inputs)) < 0.03
    assert rewritten(model, "attention")
    assert model(*(x[:0] for x in inputs)).shape == (0, 4, 9, 32)
