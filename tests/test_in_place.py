"""`qcompile.compile` reaches every way of calling a model."""

import copy
import inspect
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import INT8_ERROR, Apply, as_written, error, mlp, rewritten, run_python, tiny
from torch import nn

import qcompile
from qcompile.frontend import tracing
from qcompile.torch_internals.dynamo import can_trace_less

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_it_reaches_forward_and_keeps_the_signature():
    model, ids = tiny(transformers.BertModel), torch.arange(9)[None]
    signature = inspect.signature(model.forward)
    assert qcompile.compile(model) is model
    assert 0 < error(model.forward(ids)[0], as_written(model, ids)[0]) < INT8_ERROR
    assert inspect.signature(model.forward) == signature


def test_it_reaches_torchs_own_containers():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    for model in (mlp(), nn.TransformerEncoder(layer, 2).eval()):
        x = torch.randn(2, 9, 64)
        assert error(qcompile.compile(model)(x), as_written(model, x)) < INT8_ERROR
        assert qcompile.explain(model).coverage == 1


def test_it_reaches_an_encoder_called_on_its_own():
    model = qcompile.compile(tiny(transformers.T5Model, d_kv=16, d_ff=128, num_decoder_layers=1))
    model.get_encoder()(torch.arange(9)[None])
    assert {site.name.partition(".")[0] for site in rewritten(model)} == {"encoder"}


def test_it_reaches_the_base_of_a_peft_model():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    model = peft.get_peft_model(tiny(transformers.LlamaForCausalLM), settings).eval()
    qcompile.compile(model).generate(torch.arange(3, 9)[None], max_new_tokens=2)
    assert qcompile.explain(model).coverage > 0.95


def test_it_reaches_a_pipeline():
    extract = transformers.pipeline("feature-extraction", MINILM)
    expected = extract("A line of text.", return_tensors=True)
    qcompile.compile(extract.model)
    assert 0 < error(extract("A line of text.", return_tensors=True), expected) < 0.05


def test_it_reaches_encode_and_predict():
    library = pytest.importorskip("sentence_transformers")
    texts = ["How many people live in Berlin?", "Berlin has 3.5 million inhabitants, they say."]
    for model, call in (
        (library.SentenceTransformer(MINILM), lambda m: m.encode(texts)),
        (library.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"), lambda m: m.predict([texts])),
    ):
        expected = torch.tensor(call(model))
        assert 0 < error(torch.tensor(call(qcompile.compile(model))), expected) < 0.05
        assert qcompile.explain(model).coverage > 0.95


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights(duplicate):
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    before = model(x)
    twin = duplicate(model)
    twin[0].weight.data.neg_()
    assert 0 < error(twin(x), as_written(twin, x)) < INT8_ERROR
    assert torch.equal(model(x), before)


def test_uncompile_restores_the_model():
    model, x = mlp(), torch.randn(5, 64)
    attributes, expected = [set(vars(part)) for part in model.modules()], model(x)
    qcompile.compile(model)(x)
    assert torch.equal(qcompile.uncompile(model)(x), expected)
    assert [set(vars(part)) for part in model.modules()] == attributes
    assert qcompile.explain(model).graphs == 0


def test_it_changes_no_other_model_and_no_global_state():
    other, x = mlp(), torch.randn(5, 64)
    expected, environment = other(x), dict(os.environ)
    limit = torch._dynamo.config.recompile_limit
    qcompile.compile(mlp())(x)
    assert torch.equal(other(x), expected)
    assert (dict(os.environ), torch._dynamo.config.recompile_limit) == (environment, limit)


def test_importing_loads_neither_dynamo_nor_transformers():
    code = """
        import os, sys, torch
        before, environment = set(sys.modules), dict(os.environ)
        import qcompile
        assert dict(os.environ) == environment
        print(*{"torch._dynamo", "transformers", "sympy"} & (set(sys.modules) - before))
    """
    assert run_python(code) == ""


def test_after_the_warm_up_no_request_compiles():
    model = qcompile.compile(tiny(transformers.BertModel))
    for batch in (1, 2):
        model(torch.ones(batch, 8).long(), attention_mask=torch.ones(batch, 8).long())
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in range(2, 42):
            ids = torch.randint(256, (1 + length % 5, length))
            model(ids, attention_mask=(ids > 50).long())
    assert qcompile.explain(model).graphs == (1 if can_trace_less() else 2)


def test_one_graph_serves_images_of_every_size():
    def forward(m, image):
        return m.layer(image.unfold(2, 8, 8).unfold(3, 8, 8).flatten(-2)) + image.shape[2] % 5

    model = qcompile.compile(Apply(forward, layer=nn.Linear(64, 64)))
    for batch, size in ((2, 32), (5, 32), (2, 48), (4, 64), (3, 32)):
        image = torch.randn(batch, 3, size, size)
        assert 0 < error(model(image), as_written(model, image)) < INT8_ERROR
    assert qcompile.explain(model).graphs == 1


def test_more_graphs_than_dynamos_limit_stay_quantized():
    model = qcompile.compile(mlp())
    for rank in range(10):
        x = torch.randn(*[1] * rank, 64)
        assert error(model(x), as_written(model, x)) > 0


def test_a_return_to_eager_is_announced(monkeypatch):
    monkeypatch.setattr(tracing, "GRAPH_LIMIT", 1)
    model = qcompile.compile(mlp())
    model(torch.randn(64))
    with pytest.warns(UserWarning, match="runs in float"):
        model(torch.randn(2, 64))
    assert "limit of graphs" in str(qcompile.explain(model))


def test_sixteen_cold_threads_compile_one_graph():
    model, inputs = qcompile.compile(mlp()), [torch.randn(2 + i, 64) for i in range(16)]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(torch.no_grad()(model), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, model(x))
    assert qcompile.explain(model).graphs == 1


def test_a_warm_call_takes_no_lock():
    from qcompile.weights.watch import LOCK

    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    expected = model(x)
    with ThreadPoolExecutor(1) as pool, LOCK, model.forward._traced()._lock:
        assert torch.equal(pool.submit(torch.no_grad()(model), x).result(30), expected)


def test_a_hook_added_later_fires():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    before = model(x)
    hook = model[2].register_forward_hook(lambda _, inputs, output: -output)
    assert torch.equal(model(x), -before)
    hook.remove()
    assert torch.equal(model(x), before)


def test_layers_after_a_graph_break_keep_their_names_and_weights():
    def with_breaks(m, x):
        for layer in m.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    layers = nn.ModuleList(Apply(lambda m, x: m.fc(x), fc=nn.Linear(64, 64)) for _ in range(3))
    model, x = Apply(with_breaks, layers=layers), torch.randn(5, 64)
    qcompile.compile(model, skip="layers.1")
    assert error(model(x), as_written(model, x)) < INT8_ERROR
    assert sorted(site.name for site in rewritten(model)) == ["layers.0.fc", "layers.2.fc"]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 64, batch_first=True), nn.Linear(64, 64)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0])


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_head_after_a_packed_gru_is_quantized(in_a_list):
    inputs = torch.randn(3, 7, 8), torch.tensor([7, 4, 2])
    # Dynamo remembers what it gave up on, so the second model meets a different Dynamo.
    for _ in range(2):
        model = Tagger().eval()
        if in_a_list:
            model = Apply(lambda m, *inputs: m.all[0](*inputs), all=nn.ModuleList([model]))
        expected = model(*inputs)
        assert 0 < error(qcompile.compile(model)(*inputs), expected) < INT8_ERROR
        assert [site.name.rpartition(".")[2] for site in rewritten(model)] == ["head"]


def test_torchs_own_layers_in_a_loop_that_dynamo_gives_up_on_are_quantized():
    def until_small(m, x):
        for layer in m.layers:
            if (x := layer(x)).abs().max().item() < 1e-9:
                break
        return x

    model = Apply(until_small, layers=nn.ModuleList([nn.Linear(64, 64), mlp(), nn.Linear(64, 64)]))
    attributes, x = [set(vars(part)) for part in model.modules()], torch.randn(5, 64)
    expected = model(x)
    assert error(qcompile.compile(model)(x), expected) < INT8_ERROR
    assert qcompile.explain(model).coverage == 1
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert [set(vars(part)) for part in qcompile.uncompile(model).modules()] == attributes


def test_forked_workers_do_not_hang():
    code = """
        import os, signal, torch, qcompile, support
        torch.set_grad_enabled(False)
        torch.set_num_threads(2)
        model, x = qcompile.compile(support.mlp(256, 512)), torch.randn(64, 256)
        expected = model(x).tolist()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(model(x).tolist() != expected)
        print(os.wait()[1], model(x).tolist() == expected)
    """
    assert run_python(code) == "0 True"


def test_something_else_than_a_module_is_refused():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got function"):
        qcompile.compile(lambda x: x)
