"""By default training is exactly eager's."""

import copy

import pytest
import torch
from support import INT8_ERROR, Apply, compiled, error, mlp, rewritten
from torch import nn
from torch.utils.checkpoint import checkpoint

import qcompile
from qcompile import backend

FORWARDS = {
    "plain": lambda m, x: m.body(x),
    "checkpoint": lambda m, x: checkpoint(m.body, x, use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(m.body, x, use_reentrant=True),
}


def gradients(model, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    with torch.enable_grad():
        model(x).square().sum().backward()
    return [x.grad, *(weight.grad for weight in model.parameters() if weight.requires_grad)]


@pytest.mark.parametrize("speed_up", [compiled, qcompile.compile])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("forward", FORWARDS)
def test_gradients_are_eagers_and_inference_is_quantized_afterwards(forward, frozen, speed_up):
    body = nn.Sequential(nn.Linear(64, 128), nn.Dropout(0.5), nn.Linear(128, 64))
    model, x = Apply(FORWARDS[forward], body=body).train(), torch.randn(5, 64)
    model.requires_grad_(not frozen)
    eager, fast = copy.deepcopy(model), speed_up(model)
    torch.testing.assert_close(gradients(fast, x), gradients(eager, x), rtol=0, atol=0)
    model.function = FORWARDS["plain"]
    assert 0 < error(fast.eval()(x), eager.eval().body(x)) < INT8_ERROR


def test_enable_grad_inside_forward_gives_eagers_gradient():
    def force(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(m.body(x).sum(), x)[0]

    model, x = Apply(force, body=mlp()), torch.randn(5, 64)
    assert torch.equal(compiled(model)(x), model(x))


def test_no_grad_inside_forward_is_quantized():
    def frozen(m, x):
        with torch.no_grad():
            return m.body(x)

    model = Apply(frozen, body=mlp())
    with torch.enable_grad():
        compiled(model)(torch.randn(5, 64))
        assert torch.is_grad_enabled()
    assert len(rewritten(model)) == 2


def test_eval_mode_with_gradients_says_how_to_get_the_speed():
    backend._warn_of_gradients.cache_clear()
    model, x = mlp(), torch.randn(5, 64)
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad"):
        assert torch.equal(compiled(model)(x), model(x))
    assert "gradients" in qcompile.explain(model).sites[0].reason
