"""A graph that serves a batch or a length of 1 as well as others gives each what eager does."""

import pytest
import torch
from support import FLOAT, Apply, as_written, error
from torch import nn
from traces import needs_thrift

import qcompile

pytestmark = needs_thrift

SHAPES = [(1, 1), (3, 1), (1, 4), (3, 4), (2, 2)]


def either_way(x, mask=1):
    return x * (2 if x.shape[1] > 1 and mask is None else 3)


def strict(x):
    if x.shape[1] == 1:
        return x
    raise ValueError("one token")


def caught(x):
    try:
        return strict(x)
    except ValueError:
        return -x


def noted(x, notes):
    if x.shape[1] == 1:
        notes.append(1)
    return x


GENERAL = {
    "heads": lambda y: y.view(*y.shape[:2], 4, 16).transpose(1, 2).reshape(y.shape),
    "the last token": lambda y: y[:, -1] + y[:, 0],
    "a mean": lambda y: y - y.mean(1, keepdim=True) - y.mean(0),
    "a branch that makes no difference": either_way,
}
PARTICULAR = {
    "a branch": lambda y: either_way(y, None),
    "a branch that raises": caught,
    "a branch that changes a list": lambda y: noted(y, notes := [0]) * len(notes),
    "squeeze": lambda y: y.squeeze(1).sum(1),
    "squeeze of all": lambda y: y.squeeze().sum(0),
    "two tokens": lambda y: y[:, :2].cumsum(1) * y[:, :2].shape[1],
    "all but one token": lambda y: torch.cat([y[:, 1:], y], 1),
    "halves": lambda y: torch.cat(y.chunk(2, 1)[::-1], 1),
    "a broadcast": lambda y: y[:, :, :4, None] * y.new_ones(1, 1, 4, 4) + y[:1, :1, :1, None],
}


def assert_follows_eager(after, shapes):
    model = Apply(lambda m, x: after(m.layer(x)), layer=nn.Linear(64, 64))
    qcompile.compile(model, **FLOAT)
    for shape in shapes:
        x = torch.randn(*shape, 64)
        torch.testing.assert_close(model(x), as_written(model, x))
    return qcompile.explain(model).graphs


@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[::-1]])
@pytest.mark.parametrize("name", GENERAL)
def test_one_graph_serves_all_sizes(name, shapes):
    assert assert_follows_eager(GENERAL[name], shapes) == 1


@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[::-1]])
@pytest.mark.parametrize("name", PARTICULAR)
def test_code_that_treats_1_apart_still_does(name, shapes):
    assert_follows_eager(PARTICULAR[name], shapes)


@pytest.mark.parametrize("join", [torch.add, lambda y, z: z.expand_as(y) * y])
def test_an_input_of_one_row_is_broadcast(join):
    model = Apply(lambda m, x, z: m.layer(join(m.layer(x), z)), layer=nn.Linear(64, 64))
    qcompile.compile(model)
    for rows, others in ((1, 1), (3, 3), (3, 1), (1, 1), (2, 1), (0, 0)):
        x, z = torch.randn(rows, 64), torch.randn(others, 64)
        result, expected = model(x, z), as_written(model, x, z)
        assert result.shape == expected.shape
        assert not rows or 0 < error(result, expected) < 0.05
