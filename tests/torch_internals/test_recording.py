import logging
import operator

import pytest
import torch
from torch import nn

from qcompile.passes.graph.values import is_tensor
from qcompile.torch_internals.recording import fake_tensors, fake_twin, record


def test_a_recorded_graph_spells_calls_as_dynamo_does():
    with fake_tensors():
        x = torch.empty(4, 4)
        graph = record(lambda: torch.relu(x.T @ x).chunk(2)[1], {"x": x})
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    assert [node.target for node in calls] == [
        getattr, "matmul", torch.relu, "chunk", operator.getitem, operator.getitem,
    ]  # fmt: skip
    assert is_tensor(calls[-1])


def test_a_twin_has_the_tensors_of_its_module_but_none_of_its_hooks():
    module = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    module[0].register_forward_hook(lambda *_: pytest.fail("a hook ran"))
    with fake_tensors():
        twin = fake_twin(module)
        assert twin(torch.empty(3, 4)).shape == (3, 2)
    assert twin.state_dict().keys() == module.state_dict().keys()


def test_a_call_that_fails_on_fake_tensors_logs_nothing(caplog, monkeypatch):
    monkeypatch.setattr(
        logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler]
    )
    with fake_tensors(), pytest.raises(RuntimeError):
        torch.empty(2, 3) @ torch.empty(2, 3)
    assert not caplog.records
