"""With `cache_dir` a restart does not trace, and a stored plan is never stale."""

import copy
import importlib
import json
import sys
import textwrap

import pytest
import torch
import transformers
from generation import PROMPT, assert_quantized, generate, llama
from support import INT8_ERROR, Apply, as_written, error, mlp, run_python, tiny
from torch import nn
from traces import needs_thrift, no_trace, traces

import qcompile
from qcompile.weights import disk

pytestmark = needs_thrift

X = torch.ones(3, 64).cumsum(1).sin()
SOURCE = """
    import torch
    from torch import nn

    GAIN = 1.0

    def helper(x):
        return x + 1

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.act, self.scale = nn.Linear(64, 64), nn.ReLU(), 1.0

        def forward(self, x):
            return self.method(helper(self.act(self.layer(x)))) * self.scale * GAIN

        def method(self, x):
            return x * 2
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Imports a model's source anew, as another process would, and compiles an instance."""
    name = f"served_{tmp_path.name}"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def start(source=SOURCE, change=lambda model, module: None, **options):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        model = (module := importlib.reload(importlib.import_module(name))).Model().eval()
        change(model, module)
        return qcompile.compile(model, cache_dir=tmp_path / "cache", **options)

    def store():
        result = (model := start())(X)
        assert plans(tmp_path), qcompile.explain(model).notes
        return result

    start.store = store
    yield start
    sys.modules.pop(name, None)


def plans(folder):
    return sorted(folder.rglob("*.qplan"))


def assert_traced_and_right(model):
    before, result = traces(), model(X)
    assert traces() > before
    assert error(result, as_written(model, X)) < INT8_ERROR


def test_a_new_process_generates_without_tracing(tmp_path):
    code = """
        import sys, qcompile, torch
        from generation import generate, llama
        from traces import traces
        torch.manual_seed(0)
        model = qcompile.compile(llama(), cache_dir=sys.argv[1])
        tokens = generate(model).tolist()
        print(tokens, qcompile.explain(model).coverage, traces())
    """
    first, second = (run_python(code, tmp_path).rpartition(" ") for _ in range(2))
    assert (first[2], second[2]) == ("1", "0")
    assert first[0] == second[0]
    assert first[0].endswith("1.0")


def test_a_stored_plan_serves_any_size_and_builds_the_same_result(tmp_path):
    def hidden(model, ids):
        return model(ids).last_hidden_state

    def keys(model, ids):
        return model(ids).cache.layers[1].keys

    for model, call in ((tiny(transformers.BertModel), hidden), (llama(), keys)):
        first, second = (qcompile.compile(copy.deepcopy(model), cache_dir=tmp_path) for _ in "12")
        inputs = PROMPT, PROMPT[:, :5].repeat(3, 1)
        expected = [call(first, ids) for ids in inputs]
        with no_trace():
            assert all(map(torch.equal, [call(second, ids) for ids in inputs], expected))
        assert str(qcompile.explain(second)) == str(qcompile.explain(first))


def test_new_values_of_the_weights_are_a_hit_and_updates_are_followed(start):
    start.store()
    model = start(change=lambda model, _: nn.init.normal_(model.layer.weight))
    with no_trace():
        for _ in range(2):
            assert 0 < error(model(X), as_written(model, X)) < INT8_ERROR
            model.layer.weight.neg_()


@pytest.mark.parametrize(
    "edit", [("x + 1", "x - 1"), ("x * 2", "x * 3"), ("* GAIN", "* -GAIN"), ("= 1.0", "= 0.5")]
)
def test_edited_source_is_a_miss(start, edit):
    start.store()
    assert_traced_and_right(start(SOURCE.replace(*edit)))


CHANGES = {
    "attribute": lambda model, _: setattr(model, "scale", 3.0),
    "global": lambda _, module: setattr(module, "GAIN", 3.0),
    "layer": lambda model, _: setattr(model, "act", nn.Tanh()),
    "patched method": lambda _, module: setattr(module.Model, "method", lambda _, x: -x),
    "patched helper": lambda _, module: setattr(module, "helper", torch.cos),
    "hook": lambda model, _: model.act.register_forward_hook(lambda *call: -call[2]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_model_is_a_miss(start, name):
    stale = start.store()
    model = start(change=CHANGES[name])
    assert error(stale, expected := as_written(model, X)) > 0.1
    assert error(model(X), expected) < INT8_ERROR


def test_a_patched_layer_of_torch_is_a_miss(start, monkeypatch):
    start.store()
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x.abs())
    assert_traced_and_right(start())


def test_a_change_after_loading_is_seen(start):
    start.store()
    model = start()
    with no_trace():
        model(X)
    model.scale = -1.0
    assert_traced_and_right(model)


def test_another_config_is_a_miss(tmp_path):
    model = tiny(transformers.BertModel, num_hidden_layers=1)
    qcompile.compile(copy.deepcopy(model), cache_dir=tmp_path)(PROMPT)
    model.config.return_dict = False
    assert type(qcompile.compile(model, cache_dir=tmp_path)(PROMPT)) is tuple


@pytest.mark.parametrize("options", [{"weight_dtype": "float"}, {"activation_scheme": "none"}])
def test_another_option_is_a_miss(start, options):
    start.store()
    assert_traced_and_right(start(**options))


@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_another_version_is_a_miss(start, monkeypatch, name):
    start.store()
    # Importing its processors makes transformers replace its own module.
    library = sys.modules[name]
    monkeypatch.setattr(library, "__version__", f"{library.__version__}.1")
    assert_traced_and_right(start())


def test_another_qcompile_is_a_miss(start, monkeypatch):
    start.store()
    monkeypatch.setattr(qcompile.frontend.stored, "_own_source", lambda: "another")
    assert_traced_and_right(start())


def test_a_kernel_that_has_changed_is_a_miss(start, monkeypatch):
    start.store()
    monkeypatch.setattr(qcompile.kernels.interface, "digest", lambda _: "another")
    assert_traced_and_right(start())


def test_audit_traces_what_was_loaded(start):
    start.store()
    (model := start())(X)
    assert qcompile.audit(model, X).sites[0].error > 0


def test_a_reset_drops_what_was_loaded(start, tmp_path):
    start.store()
    (model := start())(X)
    torch.compiler.reset()
    disk.remove(plans(tmp_path))
    assert_traced_and_right(model)


@torch.compiler.assume_constant_result
def unguarded():
    return 2.0


def counting(m, x):
    m.calls += 1
    return m.layers(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.layers(x) * unguarded(), "assumed to be constant"),
        (counting, "changes the model"),
    ],
)
def test_what_cannot_be_keyed_is_not_stored_and_the_report_says_why(tmp_path, forward, reason):
    model = qcompile.compile(Apply(forward, layers=mlp(), calls=0), cache_dir=tmp_path)
    model(X)
    assert not plans(tmp_path)
    assert reason in next(note for note in qcompile.explain(model).notes if "restart" in note)


def rewrite(path, change):
    entry = json.loads(disk.read_text(path))
    change(entry)
    disk.write_text(path, json.dumps(entry))


def call_a_function(entry):
    entry["plan"]["calls"]["rows"].append(["torch.save", [0], "file"])


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "a flipped bit": lambda path: path.write_bytes(path.read_bytes().replace(b"64", b"65", 1)),
    "no JSON": lambda path: disk.write_text(path, "{"),
    "no plan": lambda path: rewrite(path, lambda entry: entry.pop("plan")),
    "a call of no operator": lambda path: rewrite(path, call_a_function),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_entry_costs_one_trace(start, tmp_path, name):
    start.store()
    DAMAGE[name](*plans(tmp_path))
    assert_traced_and_right(start())
    with no_trace():
        start()(X)


def test_the_folder_keeps_within_its_limit_and_loses_what_is_unused(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "LIMIT", 35_000)
    paths = [disk.entry_path(tmp_path, "config", str(index)) for index in range(5)]
    for path in paths:
        disk.write(path, torch.zeros(10_000, dtype=torch.uint8))
        assert disk.read(paths[0]) is not None
    assert disk.entries(tmp_path) == [paths[0], *paths[-2:]]


def test_a_checkpoint_carries_no_plan(tmp_path):
    model = qcompile.compile(llama(num_hidden_layers=1), cache_dir=tmp_path / "cache")
    generate(model)
    assert_quantized(model)
    qcompile.save(model, tmp_path / "saved")
    assert len(plans(tmp_path / "cache")) == 1
    assert not plans(tmp_path / "saved")
