"""Weights with a dominant direction, or with columns of very different sizes."""

import pytest
import torch
import transformers
from support import ISAS, Apply, compiled, error, rewritten, tiny
from test_kernels import kernel_and_constant
from torch import nn

import qcompile
from qcompile.formats import packing, product, rounding
from qcompile.formats.format import Layout
from qcompile.formats.table import choose_format

INPUTS, OUTPUTS = 200, 100
ORDINARY_ERROR = {"int8": 0.013, "int4": 0.11, "fp8": 0.045}
each_dtype = pytest.mark.parametrize("weight_dtype", ORDINARY_ERROR)


def scaled_columns(sizes):
    return torch.randn(OUTPUTS, INPUTS) / sizes, torch.randn(40, INPUTS) * sizes


def one_column(size):
    return scaled_columns(torch.ones(INPUTS).index_fill(0, torch.tensor(7), size))


def dominant(count):
    """The inputs have no part along the directions, so the result is that of the rest alone."""
    directions = torch.linalg.qr(torch.randn(INPUTS, count)).Q.T
    x = torch.randn(40, INPUTS)
    weight = torch.randn(OUTPUTS, INPUTS) + 500 * torch.randn(OUTPUTS, count) @ directions
    return weight, x - x @ directions.T @ directions


def unused_column():
    weight, x = one_column(1e6)
    return weight.index_fill(1, torch.tensor(7), 0), x


def uneven_rows_too():
    weight, x = one_column(5e4)
    return weight * torch.logspace(-4, 4, OUTPUTS)[:, None], x


HARD = {
    "a tiny column": lambda: one_column(5e4),
    "a huge column": lambda: one_column(1e-4),
    "columns of every size": lambda: scaled_columns(torch.logspace(-4, 4, INPUTS)),
    "an unused column": unused_column,
    "uneven rows too": uneven_rows_too,
    "one direction": lambda: dominant(1),
    "three directions": lambda: dominant(3),
    "nothing but one direction": lambda: (torch.ones(OUTPUTS, INPUTS), torch.randn(40, INPUTS)),
}


def format_for(weight_dtype):
    return choose_format(weight_dtype, None, INPUTS)


def error_by_channel(result, expected):
    sizes = expected.norm(dim=0)
    return error(result / sizes, expected / sizes)


@each_dtype
@pytest.mark.parametrize("case", HARD)
def test_a_hard_weight_is_as_accurate_as_any_other_in_each_kernel(case, weight_dtype):
    matrix, x = HARD[case]()
    weight, expected = rounding.quantize(matrix, format_for(weight_dtype)), x @ matrix.T
    reference = product.linear(x, weight, None, "dynamic")
    assert error_by_channel(reference, expected) < ORDINARY_ERROR[weight_dtype]
    assert (
        error_by_channel(x @ rounding.dequantize(weight).T, expected) < ORDINARY_ERROR[weight_dtype]
    )
    for provider in [*(f"cpu_*_{isa}" for isa in ISAS), "aten"]:
        kernel, constant = kernel_and_constant(provider, weight, "dynamic")
        result = kernel(x, constant, None)
        assert error_by_channel(result, reference) < ORDINARY_ERROR[weight_dtype] / 10
        if provider != "aten":
            assert torch.equal(kernel(x[5:6], constant, None), result[5:6])
            assert torch.equal(
                kernel(x, kernel.round_to_nearest(matrix.T.contiguous().T), None), result
            )


@pytest.mark.parametrize("shape", [(32, 128), (64, 64), (1000, 32), (384, 1536)])
def test_an_ordinary_weight_gets_no_conditioning(shape):
    for matrix in (torch.randn(shape), torch.zeros(shape)):
        assert rounding.conditioning_for(matrix, format_for("int8")) is None


@pytest.mark.parametrize("size", [4, 6])
def test_a_few_large_channels_with_small_columns_cost_nothing(size):
    sizes = torch.ones(384).index_fill(0, torch.arange(5, 384, 96), size)
    matrix, x = torch.randn(384, 384) / sizes, torch.randn(40, 384) * sizes**1.25
    weight = rounding.quantize(matrix, format_for("int8"))
    assert weight.conditioning is not None
    assert error(product.linear(x, weight, None, "dynamic"), x @ matrix.T) < 0.011


def test_a_large_column_is_not_taken_for_a_small_channel():
    sizes = torch.ones(384).index_fill(0, torch.tensor(7), 0.2).index_fill(0, torch.tensor(9), 4)
    weight = rounding.quantize(torch.randn(384, 384) * sizes, format_for("int8"))
    balance = weight.conditioning.balance
    assert balance[7] < 0.25
    assert balance[9] < 1.1 * balance.median()


IRREGULAR = {
    "read by few rows": lambda: torch.randn(1536, 16).sign() * 4 * (torch.rand(1536, 16) < 1 / 16),
    "used as a bias": lambda: 0.8 + 0.6 * torch.randn(1536, 16),
}


@pytest.mark.parametrize("case", IRREGULAR)
def test_large_channels_with_irregular_columns_of_ordinary_size_cost_less(case):
    matrix, x, format = torch.randn(1536, 384), torch.randn(40, 384), format_for("int8")
    matrix[:, ::24], x[:, ::24] = IRREGULAR[case](), 8 * x[:, ::24]
    balanced, plain = (
        error(product.linear(x, weight, None, "dynamic"), x @ matrix.T)
        for weight in (
            rounding.quantize(matrix, format),
            format.code_type.round_rows(matrix, format),
        )
    )
    assert balanced < 0.8 * plain


@pytest.mark.parametrize("shape", [(384, 384), (100, 2000), (3, 384)])
def test_a_weight_with_long_tails_everywhere_loses_little_by_its_balance(shape):
    matrix, x = torch.distributions.StudentT(2).sample(shape), torch.randn(200, shape[1])
    result = product.linear(x, rounding.quantize(matrix, format_for("int8")), None, "dynamic")
    assert error_by_channel(result, x @ matrix.T) < 1.15 * ORDINARY_ERROR["int8"]


@pytest.mark.parametrize("inputs", [64, 384, 1536])
def test_a_rows_rounding_errors_cancel_on_the_inputs_mean(inputs):
    matrix = torch.randn(500, inputs)
    errors = rounding.dequantize(rounding.quantize(matrix, format_for("int8"))) - matrix
    assert errors.sum(1).square().sum() < 0.4 * errors.square().sum()


def test_a_broken_row_leaves_the_others_right():
    matrix, x = one_column(5e4)
    matrix[0, 3], matrix[1, 4] = torch.nan, torch.inf
    result = product.linear(x, rounding.quantize(matrix, format_for("int8")), None, "dynamic")
    assert not result[:, :2].isfinite().any()
    assert error(result[:, 2:], x @ matrix[2:].T) < ORDINARY_ERROR["int8"]


def test_the_thread_count_changes_no_byte():
    matrix = torch.randn(3000, 200) * torch.logspace(-2, 2, 200) + 300 * torch.randn(200)
    threads, results = torch.get_num_threads(), []
    for count in (3, 1, threads):
        torch.set_num_threads(count)
        results.append(packing.quantize_and_pack(matrix, format_for("int8")))
    assert torch.equal(results[0], results[1])


@pytest.mark.usefixtures("each_isa")
def test_rows_of_a_table_are_restored():
    format, rows = format_for("int8"), torch.tensor([99, 0, 17])
    matrix = dominant(3)[0] * torch.logspace(-1, 1, INPUTS)
    packed = packing.quantize_and_pack(matrix, format)
    settings = str(format), OUTPUTS, INPUTS
    expected = torch.ops.qcompile.dequantize(packed, None, *settings)[rows]
    assert error(torch.ops.qcompile.dequantize(packed, rows, *settings), expected) < 1e-6
    assert error(expected, matrix[rows]) < 1e-3


def test_a_damaged_header_reads_nothing_past_the_weight():
    layout = Layout(format_for("int8"), OUTPUTS, INPUTS)
    packed = torch.full(packing.packed_shape(layout), 127, dtype=packing.DTYPE)
    x, settings = torch.randn(3, INPUTS), (str(layout.format), OUTPUTS, INPUTS)
    torch.ops.qcompile.quantized_linear(x, packed, None, *settings, "dynamic")
    with pytest.raises(ValueError, match="damaged"):
        packing.unpack(packed, layout)


def test_fused_layers_each_follow_their_own_weight_through_updates():
    def gated(m, x):
        return m.gate(x).relu() * m.up(x), m.side(x)

    layers = {name: nn.Linear(INPUTS, OUTPUTS) for name in ("gate", "up", "side")}
    model, (_, x) = Apply(gated, **layers), one_column(1)
    fast = compiled(model)
    side = fast(x)[1]
    for layer in (model.gate, model.up):
        matrix, x_across = dominant(1)
        layer.weight.copy_(matrix)
        assert error(fast(x_across)[0], model(x_across)[0]) < 0.02
        assert torch.equal(fast(x)[1], side)
    assert len(rewritten(model)) == 3
    assert qcompile.explain(model).graphs == 1


def test_each_of_a_stack_of_experts_has_its_own():
    pairs = [scaled_columns(torch.ones(INPUTS)), dominant(2), one_column(5e4)]
    stack, x = torch.stack([matrix for matrix, _ in pairs]), torch.cat([x for _, x in pairs])
    kernel, _ = kernel_and_constant(
        "cpu", rounding.quantize(stack[0], format_for("int8")), "dynamic"
    )
    ends = torch.tensor([40, 80, 120], dtype=torch.int32)
    result = kernel.multiply_experts(x, kernel.round_to_nearest(stack), ends)
    for rows, (matrix, own) in zip(result.split(40), pairs, strict=True):
        assert error(rows, own @ matrix.T) < ORDINARY_ERROR["int8"]


def hard_language_model():
    """Softmax ignores the direction that its tied output layer's rows share."""
    model = tiny(transformers.GPT2LMHeadModel, num_hidden_layers=1, use_cache=False)
    model.lm_head.weight.add_(1)
    model.transformer.h[0].ln_2.weight[3] = 1e4
    model.transformer.h[0].mlp.c_fc.weight[3] /= 1e4
    return model


def test_saving_and_exporting_keep_the_bits(tmp_path):
    model, ids = hard_language_model(), torch.arange(20)[None]
    expected = model(ids).logits
    result = qcompile.compile(model)(ids).logits
    assert error(result, expected) < 0.03
    assert error(qcompile.export(model, (ids,)).module()(ids).logits, result) < 0.005
    qcompile.save(model, tmp_path)
    loaded = qcompile.load(tmp_path)
    assert error(loaded(ids).logits, expected) < 0.03
    for layer, matrix in (
        (loaded.lm_head, model.lm_head.weight),
        (loaded.transformer.h[0].mlp.c_fc, model.transformer.h[0].mlp.c_fc.weight.T),
    ):
        assert packing.unpack(layer.weight, layer.layout).conditioning is not None
        assert torch.equal(layer.weight, packing.quantize_and_pack(matrix, layer.layout.format))


def test_calibration_keeps_the_conditioning():
    matrix, x = one_column(5e4)
    model = nn.Sequential(nn.Linear(INPUTS, OUTPUTS, bias=False)).eval()
    model[0].weight.copy_(matrix)
    qcompile.calibrate(model, [x[torch.randint(40, (9,))] * torch.randn(64, 9, INPUTS)])
    assert error(model(x), x @ matrix.T) < ORDINARY_ERROR["int4"]
