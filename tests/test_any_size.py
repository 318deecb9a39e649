"""No size of input costs a trace of its own, also in a model that a trace would unroll."""

import pytest
import torch
import transformers
from generation import SETTINGS, assert_alike, generate, pair
from support import FLOAT, INT8_ERROR, Apply, as_written, error, mlp, rewritten, tiny
from torch import nn
from traces import no_trace, traces

import qcompile

DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    **SETTINGS,
}
ONLY_LINEAR = "only its linear layers quantized"


def test_a_hybrid_model_generates_from_a_prompt_of_any_length():
    fast, eager = pair(tiny(transformers.Qwen3_5ForCausalLM, **DELTA_NET), **FLOAT)
    generate(fast, max_new_tokens=3)
    with no_trace():
        for length in (5, 64, 65, 200):
            ids = torch.randint(1, 256, (1, length))
            assert_alike(fast, eager, lambda m, ids=ids, **more: generate(m, ids, **more), 1e-4)
    assert ONLY_LINEAR not in str(qcompile.explain(fast))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "Qwen3NextModel",
            DELTA_NET | {"mlp_only_layers": [0], "layer_types": ["linear_attention"]},
        ),
        ("MambaModel", {"state_size": 4}),
        ("Mamba2Model", {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8}),
    ],
)
def test_a_recurrence_is_one_node(name, settings):
    model = tiny(getattr(transformers, name), **settings, num_hidden_layers=1, use_cache=False)
    qcompile.compile(model, **FLOAT)(torch.randint(256, (2, 9)))
    with no_trace():
        for shape in ((2, 16), (3, 70), (4, 130)):
            ids = torch.randint(256, shape)
            expected = as_written(model, ids)[0]
            assert error(model(ids)[0], expected) < 1e-5
    assert ONLY_LINEAR not in str(qcompile.explain(model))


def test_a_recurrence_calls_no_other_function():
    with pytest.raises(ValueError, match="no recurrence"):
        torch.ops.qcompile.recurrence('["torch", "neg", ["input"], {}, []]', [torch.ones(1)])


def test_swin_is_traced_for_its_first_size_alone():
    settings = transformers.SwinConfig(embed_dim=64, depths=[2], num_heads=[2], window_size=4)
    fast, eager = pair(transformers.SwinModel(settings).eval())
    first = torch.randn(2, 3, 32, 32)
    fast(first)
    with no_trace(), torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 3, 48, 48), (1, 3, 37, 61), (3, 3, 32, 64)):
            image = torch.randn(shape)
            assert 0 < error(fast(image)[0], eager(image)[0]) < INT8_ERROR
            assert ONLY_LINEAR in str(qcompile.explain(fast))
        fast(torch.cat([first, first]))
    assert ONLY_LINEAR not in str(qcompile.explain(fast))


def test_qwen_vl_is_traced_for_its_first_size_alone():
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    settings = transformers.Qwen2_5_VLConfig(
        text_config=sizes | heads | SETTINGS
        | {"num_hidden_layers": 1, "vocab_size": 256, "rope_parameters": rotary},
        vision_config=sizes
        | {"depth": 1, "num_heads": 4, "out_hidden_size": 64, "patch_size": 4, "window_size": 16},
        image_token_id=255,
    )  # fmt: skip
    fast, eager = pair(transformers.Qwen2_5_VLForConditionalGeneration(settings).eval())

    def way(height, width):
        ids = torch.tensor([[3, *[255] * (height * width // 4), 4, 5]])
        inputs = {
            "pixel_values": torch.randn(height * width, 96),
            "image_grid_thw": torch.tensor([[1, height, width]]),
            "mm_token_type_ids": (ids == 255).int(),
        }
        return lambda model, **more: generate(model, ids, max_new_tokens=3, **inputs, **more)

    way(6, 8)(fast)
    with no_trace(), torch.compiler.set_stance("fail_on_recompile"):
        for grid in ((8, 8), (4, 14), (12, 10)):
            assert_alike(fast, eager, way(*grid))
    assert "model.visual.blocks.0.attn.qkv" in [site.name for site in rewritten(fast)]


def test_a_loop_over_a_size_is_traced_twice_and_then_runs_as_python():
    def forward(m, x):
        return sum(m.layers(x[:, 4 * i : 4 * i + 4]) for i in range(x.shape[1] // 4))

    model, before = qcompile.compile(Apply(forward, layers=mlp())), traces()
    for length in (8, 12, 16, 20, 24, 9):
        x = torch.randn(2, length, 64)
        expected = as_written(model, x)
        assert 0 < error(model(x), expected) < INT8_ERROR
        assert (ONLY_LINEAR in str(qcompile.explain(model))) == (length > 12)
    assert traces() - before == 2


def test_a_loop_after_a_graph_break_stops_being_traced():
    def forward(m, x):
        torch._dynamo.graph_break()
        return sum(m.layer(row) for row in x.unbind())

    model = qcompile.compile(Apply(forward, layer=nn.Linear(64, 64)))
    for rows in (2, 3, 4):
        model(torch.randn(rows, 64))
    with no_trace():
        for rows in (5, 6, 7, 3):
            x = torch.randn(rows, 64)
            assert 0 < error(model(x), as_written(model, x)) < INT8_ERROR


def test_a_number_is_found_among_open_ones():
    def forward(m, x, chosen):
        return m.layers(x), 2 in x.shape, 0 in chosen, 3 in dict(enumerate(chosen)).values()

    model = qcompile.compile(Apply(forward, layers=mlp()))
    for rows, chosen in ((2, (0, 3)), (4, (1, 2)), (4, (3, 0))):
        x = torch.randn(rows, 64)
        assert model(x, chosen)[1:] == as_written(model, x, chosen)[1:]


def test_branches_on_sizes_each_keep_their_graph():
    def forward(m, x):
        rows = len(x)
        return m.layers(x) * (1 if rows == 4 else 2 if rows < 8 else 3 if rows % 2 else 4)

    model = qcompile.compile(Apply(forward, layers=mlp()))
    for rows in (1, 4, 6, 9, 10, 11, 12):
        model(torch.randn(rows, 64))
        assert ONLY_LINEAR not in str(qcompile.explain(model))
