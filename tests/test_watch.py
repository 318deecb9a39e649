"""Watching the weights loses no update, costs no checksum at rest, and breaks nothing of torch."""

import ctypes
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import INT8_ERROR, as_written, error, mlp, rewritten, serving
from torch import nn

import qcompile
from qcompile.weights import store, watch
from qcompile.weights.binding import Binder


def is_current(model, x):
    return 0 < error(model(x), as_written(model, x)) < INT8_ERROR


def recorded(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))
    return calls


@pytest.fixture
def x():
    return torch.randn(5, 64)


@pytest.fixture(params=["allocated", "mapped"])
def model(request, tmp_path):
    model = mlp()
    if request.param == "mapped":
        save_file(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    return qcompile.compile(model)


@pytest.fixture
def alone(monkeypatch):
    """Beside another thread, such as pytest's, a held weight comes to rest only after a time."""
    monkeypatch.setattr(watch, "_has_other_threads", lambda: False)


@pytest.fixture
def another_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.usefixtures("another_thread")
def test_a_model_at_rest_is_not_bound_again(model, x, monkeypatch):
    other = qcompile.compile(mlp())
    for _ in range(2):
        model(x)
        model[0].weight.data.neg_()
    model(x)
    other(x)
    other[0].weight.data.neg_()
    other(x)
    binds = recorded(monkeypatch, Binder, "_bind")
    assert is_current(model, x)
    assert not binds


@pytest.mark.usefixtures("alone")
def test_weights_that_share_a_storage_come_to_rest(x, monkeypatch):
    model = mlp()
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    )
    qcompile.compile(model)(x)
    model[2].weight.data.neg_()
    model(x)
    binds = recorded(monkeypatch, Binder, "_bind")
    assert is_current(model, x)
    assert not binds


@pytest.mark.usefixtures("alone")
def test_a_warm_call_runs_no_python_for_each_weight(x):
    def python_calls(depth):
        model = qcompile.compile(nn.Sequential(*[nn.Linear(64, 64) for _ in range(depth)]))
        kept, files = model.state_dict(), []
        model(x)
        sys.setprofile(lambda f, event, _: event == "call" and files.append(f.f_code.co_filename))
        model(x)
        sys.setprofile(None)
        del kept
        return sum("qcompile/weights" in file for file in files)

    assert 0 < python_calls(2) == python_calls(6)


def write_under_way(model, x, pointer):
    """Plays an operation that took its pointer before a call, and writes after it."""
    model(x)
    ctypes.memset(pointer, 0, model[0].weight.nbytes // 2)


@pytest.mark.usefixtures("another_thread")
class TestAWriteThatBeganBeforeACall:
    def test_through_the_weight_itself(self, model, x):
        write_under_way(model, x, model[0].weight.data_ptr())
        torch.autograd.graph.increment_version(model[0].weight)
        assert is_current(model, x)

    def test_through_a_tensor_that_is_kept(self, model, x, monkeypatch):
        monkeypatch.setattr(watch, "PATIENCE", float("inf"))
        kept = model[0].weight.data
        write_under_way(model, x, kept.data_ptr())
        assert is_current(model, x)

    @pytest.mark.parametrize("hold", [lambda w: w.data, lambda w: torch._C.ScriptList([w])])
    def test_however_long_it_takes(self, model, x, hold, monkeypatch):
        monkeypatch.setattr(watch, "PATIENCE", 0)
        holder = hold(model[0].weight)
        write_under_way(model, x, model[0].weight.data_ptr())
        del holder
        assert is_current(model, x)

    def test_of_an_inference_tensor(self, x, monkeypatch):
        monkeypatch.setattr(watch, "PATIENCE", float("inf"))
        with torch.inference_mode():
            model = qcompile.compile(mlp())
            write_under_way(model, x, model[0].weight.data_ptr())
            assert is_current(model, x)


@pytest.mark.usefixtures("another_thread")
def test_a_kept_state_dict_stops_costing_checksums(x, monkeypatch):
    model = qcompile.compile(mlp())
    kept = model.state_dict()
    model(x)
    monkeypatch.setattr(watch, "PATIENCE", 0)
    model(x)
    checksums = recorded(monkeypatch, store, "content_hash")
    model(x)
    assert not checksums
    kept["0.weight"].neg_()
    assert is_current(model, x)


def test_a_write_that_is_undone_during_packing_leaves_no_trace(x, monkeypatch):
    model, prepare = qcompile.compile(mlp()), store.Folded._prepare

    def disturbed(self, weight):
        model[0].weight.data.neg_()
        constant = prepare(self, weight)
        model[0].weight.data.neg_()
        return constant

    monkeypatch.setattr(store.Folded, "_prepare", disturbed)
    model(x)
    assert is_current(model, x)


def test_each_update_shows_while_other_threads_serve(model, x):
    weight = model[0].weight
    writes = weight.neg_, lambda: weight.data.neg_(), lambda: torch._foreach_neg_([weight])
    expected = [model(x)]
    weight.neg_()
    expected.append(model(x))

    with serving(model, x):
        for step in range(300):
            writes[step % 3]()
            assert torch.equal(model(x), expected[step % 2])
    assert len(rewritten(model)) == 2


@pytest.mark.parametrize("is_made_first", [True, False])
def test_a_numpy_view_stays_aliased_and_its_writes_show(model, x, is_made_first, monkeypatch):
    if not is_made_first:
        model(x)
    array = model[0].weight.detach().numpy()
    for _ in range(2):
        model(x)
        array *= -1
        assert torch.equal(model[0].weight, torch.tensor(array))
        assert is_current(model, x)
    array *= -1
    del array
    assert is_current(model, x)
    checksums = recorded(monkeypatch, store, "content_hash")
    model(x)
    assert not checksums
    assert not any("checksum" in note for note in qcompile.explain(model).notes)


def test_a_weight_that_moves_to_shared_memory_is_checksummed(model, x):
    model(x)
    pointer = model.share_memory()[0].weight.data_ptr()
    write_under_way(model, x, pointer)
    assert is_current(model, x)
    assert any("checksums 2 " in note for note in qcompile.explain(model).notes)


def test_weights_can_be_swapped(model, x):
    model(x)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(128, 64)))
    assert is_current(model, x)
    assert len(rewritten(model)) == 2


def test_a_weight_can_grow(x):
    model = qcompile.compile(mlp())
    model(x)
    model[0].weight.data.resize_(256, 64).normal_()
    assert is_current(model, x)


def test_uncompile_leaves_nothing_on_the_weights(model, x):
    expected = as_written(model, x)
    model(x)
    wire = watch.Watch.find(model[0].weight).is_armed
    qcompile.uncompile(model)
    assert not wire
    assert not any(vars(weight.untyped_storage()) for weight in model.parameters())
    assert torch.equal(model(x), expected)
