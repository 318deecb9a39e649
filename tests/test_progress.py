"""Only the first packing of a large model shows a progress bar."""

import torch
from support import mlp

import qcompile
from qcompile.weights import progress


def test_a_small_model_is_packed_quietly(capsys):
    qcompile.compile(mlp())(torch.randn(5, 64))
    assert capsys.readouterr() == ("", "")


def test_a_large_model_shows_progress_but_not_for_updates_or_more_graphs(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LARGE", 10_000)
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    model(x)
    assert "qcompile: packing: 100%" in capsys.readouterr().err
    model(x[None])
    for assign in (False, True):
        model.load_state_dict(mlp().state_dict(), assign=assign)
        model(x)
    assert capsys.readouterr() == ("", "")
