"""A mixture's stacked experts."""

import pytest
import torch
import transformers.integrations.moe
from support import INT8_ERROR, Apply, compiled, error, parameter, rewritten, tiny

import qcompile
from qcompile.formats.format import Layout
from qcompile.formats.table import choose_format
from qcompile.weights.layers import QuantizedStack
from qcompile.weights.module_formats import round_and_pack

grouped_mm = torch.ops.transformers.grouped_mm_fallback


def mixture(dtype=torch.float32):
    settings = {"num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.1}
    # With every expert chosen, no rounding can change the routing.
    return tiny(transformers.MixtralModel, **settings, num_experts_per_tok=4).to(dtype)


def stack():
    return Apply(lambda m, x, ends: grouped_mm(x, m.weight.mT, ends), weight=parameter(4, 100, 72))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_runs_its_experts_quantized(dtype):
    model, ids = mixture(dtype), torch.randint(256, (2, 9))
    expected = model(ids)[0]
    assert 0 < error(qcompile.compile(model)(ids)[0], expected) < 2 * INT8_ERROR
    shapes = [site.shape for site in rewritten(model) if "experts" in site.name]
    assert shapes == [(4, 256, 64), (4, 64, 128)] * 2
    assert qcompile.explain(model).coverage > 0.95


@pytest.mark.parametrize("weight_dtype", ["int8", "int4", "fp8"])
def test_each_expert_gives_the_bits_of_a_plain_layer_and_follows_updates(weight_dtype):
    model, x, ends = stack(), torch.randn(72, 30).T, torch.tensor([7, 7, 8, 25]).int()
    plain = Apply(lambda m, x: x @ m.weight.T, weight=parameter(100, 72))
    for _ in range(2):
        result = compiled(model, weight_dtype=weight_dtype)(x, ends)
        for expert, rows in ((0, slice(7)), (2, slice(7, 8)), (3, slice(8, 25))):
            plain.weight.copy_(model.weight[expert])
            assert torch.equal(result[rows], compiled(plain, weight_dtype=weight_dtype)(x)[rows])
        assert not result[25:].any()
        model.weight[2].neg_()


@pytest.mark.parametrize("ends", [[5, 3, 8, 9], [-1, 3, 8, 9], [1, 2, 3, 10]])
def test_ends_outside_the_rows_are_refused(ends):
    with pytest.raises(ValueError, match="must rise to at most 9"):
        compiled(stack())(torch.randn(9, 72), torch.tensor(ends).int())


@pytest.mark.parametrize("options", [{"kernels": "aten"}, {"skip": "*.experts"}])
def test_experts_without_a_kernel_run_as_written(options):
    model, ids = mixture(), torch.randint(256, (2, 9))
    assert error(compiled(model, **options)(ids)[0], model(ids)[0]) < 2 * INT8_ERROR
    left = [site for site in qcompile.explain(model).sites if "experts" in site.name]
    assert [(site.kernel, bool(site.reason)) for site in left] == [(None, True)] * 4


def test_an_audit_measures_experts_and_an_export_packs_them():
    model, ids = mixture(), torch.randint(256, (2, 9))
    errors = [site.error for site in qcompile.audit(model, ids).sites if "experts" in site.name]
    assert len(errors) == 4
    assert all(0 < found < INT8_ERROR for found in errors)
    program = qcompile.export(model, (ids,), {"use_cache": False})
    assert not [x for x in program.state_dict.values() if x.dim() == 3]
    assert error(program.module()(ids, use_cache=False)[0], model(ids)[0]) < 2 * INT8_ERROR


def test_calibration_lowers_the_error_of_experts_and_an_export_keeps_their_bits():
    model, ids = mixture(), torch.randint(32, (8, 64))
    options = {"weight_dtype": "int4", "skip": "*.self_attn"}
    expected = model(ids)[0]
    nearest = error(qcompile.compile(model, **options)(ids)[0], expected)
    result = qcompile.calibrate(model, ids.split(4), **options)(ids)[0]
    assert error(result, expected) < 0.8 * nearest
    program = qcompile.export(model, (ids,), {"use_cache": False})
    assert error(program.module()(ids, use_cache=False)[0], result) < 0.02


def packed_stack():
    layout = Layout(choose_format("int4", None, 72), 100, 72)
    packed = [round_and_pack(matrix, layout) for matrix in parameter(4, 100, 72)]
    return QuantizedStack(torch.stack(packed), layout, "dynamic", torch.float32)


def test_a_packed_stack_runs_alike_as_written_and_compiled():
    model, x, ends = packed_stack(), torch.randn(30, 72), torch.tensor([7, 7, 8, 25]).int()
    result = model(x, ends)
    assert error(result, grouped_mm(x, model.dequantize().mT, ends)) < INT8_ERROR
    assert torch.equal(compiled(model)(x, ends), result)
    assert [site.shape for site in rewritten(model)] == [(4, 100, 72)]
    assert qcompile.explain(model).coverage == 1


@torch.enable_grad()
def test_gradients_pass_through_a_packed_stack():
    model, ends = packed_stack(), torch.tensor([7, 7, 8, 25]).int()
    x, gradient = torch.randn(30, 72, requires_grad=True), torch.randn(30, 100)
    results = model(x, ends), grouped_mm(x, model.dequantize().mT, ends)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, gradient) for y in results))
