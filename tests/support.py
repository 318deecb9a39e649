"""What tests of every kind need: small models, and measures of a result."""

from torch import nn

import qcompile

INT8_ERROR = 0.03
"""Rounding both sides of a product to int8 costs about 1%, and a few layers add up."""


def error(result, expected):
    """The relative L2 error."""
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def mlp(width=64, hidden=128):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).eval()


def tiny(model_class, **settings):
    """A transformers model of two layers with random weights."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 256,
    }
    return model_class(model_class.config_class(**sizes | settings)).eval()


def rewritten(model, kind="linear"):
    """The sites of one kind that have a kernel."""
    return [site for site in qcompile.explain(model).sites if site.kind == kind and site.kernel]
