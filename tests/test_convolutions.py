"""Convolutional networks run as one program, with channels last between its steps."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import FLOAT, INT8_ERROR, Apply, as_written, compiled, error, programs, rewritten
from torch import nn

import qcompile
from qcompile.export.operators import program as operator
from qcompile.kernels.cpu.provider import NativeProvider
from qcompile.program.provider import REFERENCE


def batch_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    for vector, low in zip(norm.state_dict().values(), (0.5, -0.5, -0.5, 0.5), strict=False):
        vector.uniform_(low, low + 1)
    return norm


class Block(nn.Module):
    """As torchvision writes it, in place."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            batch_norm(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 1),
            batch_norm(outputs),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


def resnet():
    stem = nn.Conv2d(3, 64, 7, 2, 3), batch_norm(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(72, 10)
    return nn.Sequential(*stem, Block(64, 64, 1), Block(64, 72, 2), *head).eval()


def kinds_of_step(model):
    return [type(step).__name__ for program in programs(model) for step in program.steps]


def calls_as_written(model):
    graph = qcompile.explain(model).outlines[-1]
    return [*graph.before, *graph.between, *graph.after]


def after_stem(*layers, channels=40, dimensions=2):
    """The first convolution sees the raw input, and so is never rounded."""
    stem = (nn.Conv1d, nn.Conv2d)[dimensions - 1](3, channels, 1)
    return nn.Sequential(stem, *layers).eval()


def branches(*layers, channels=40, dimensions=2):
    """Gives each layer's result on one stem's."""
    stem, layers = after_stem(channels=channels, dimensions=dimensions), nn.ModuleList(layers)
    return Apply(lambda m, x: [f(m.stem(x)) for f in m.layers], stem=stem, layers=layers)


def assert_alike(results, expected, tolerance):
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (result.dtype, result.stride()) == (wanted.dtype, wanted.stride()), number
        assert error(result, wanted) < tolerance, number


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_residual_network_is_one_program_with_nothing_between_its_convolutions(layout):
    model, x = resnet(), torch.randn(2, 3, 37, 45).contiguous(memory_format=layout)
    assert error(compiled(model)(x), model(x)) < INT8_ERROR
    kinds = kinds_of_step(model)
    first = kinds.index("FloatConvolution")
    assert kinds[first : first + 8] == [
        "FloatConvolution",
        "Pooling",
        *["Convolution"] * 5,
        "Reduce",
    ]
    assert not calls_as_written(model)
    report = qcompile.explain(model)
    stem, *others = rewritten(model, "convolution")
    assert (stem.format, stem.reason, stem.shape) == (
        "float",
        "it sees the raw input",
        (64, 3, 7, 7),
    )
    assert [site.format for site in others] == ["w8a8"] * 5
    matrices = sum(x.numel() for x in model.parameters() if x.dim() > 1)
    assert report.coverage == pytest.approx(1 - (64 * 147 + 720) / matrices)


def images_layers():
    return [
        nn.Conv2d(40, 33, 3, padding=1),
        nn.Conv2d(40, 48, (2, 5), (3, 2), (0, 4), bias=False),
        nn.Conv2d(40, 32, (3, 4), padding="same", dilation=(2, 3)),
        nn.Conv2d(40, 64, 4, 4),
        nn.Conv2d(40, 130, 1),
        nn.Conv2d(40, 130, 1, 2, 3),
        nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(40, 32, 3, 2, 1)),
    ]


def signal_layers():
    return [
        nn.Conv1d(64, 48, 3, 2),
        nn.Conv1d(64, 48, 5, padding=7, dilation=4),
        nn.Sequential(nn.ConstantPad1d((3, 0), 0), nn.Conv1d(64, 32, 4)),
    ]


@pytest.mark.parametrize(("options", "tolerance"), [({}, 0.015), (FLOAT, 1e-5)])
def test_strides_padding_and_dilation_give_eagers_results(options, tolerance):
    images, signals = (
        branches(*images_layers()),
        branches(*signal_layers(), channels=64, dimensions=1),
    )
    for model, x in ((images, torch.randn(2, 3, 13, 9)), (signals, torch.randn(3, 3, 301))):
        assert_alike(compiled(model, **options)(x), model(x), tolerance)
        assert kinds_of_step(model).count("Convolution") == (0 if options else len(model.layers))
        assert not calls_as_written(model)


@pytest.mark.parametrize("scheme", ["dynamic", "none"])
def test_overlapping_patches_are_rounded_as_in_the_reference(scheme, each_isa, monkeypatch):
    settings = (3, 1, 1), ((5, 1), 1, (9, 0), 3), (3, 2, 1), (2, 1, 1), ((1, 7), 1, 3, 2)
    model = branches(*(nn.Conv2d(64, 40, *numbers) for numbers in settings), channels=64)
    fast, x = compiled(model, activation_scheme=scheme), torch.randn(3, 3, 9, 11)
    results = fast(x)
    monkeypatch.setattr(NativeProvider, "load", lambda _, program: REFERENCE.load(program))
    torch.compiler.reset()
    assert_alike(results, fast(x), 3e-4)


def test_depthwise_grouped_and_thin_layers_run_in_float_inside_the_program():
    model = branches(
        nn.Sequential(nn.Conv2d(40, 40, 3, 2, 1, groups=40), batch_norm(40), nn.SiLU()),
        nn.Conv2d(40, 40, (1, 7), padding=(0, 9), dilation=2, groups=40, bias=False),
        nn.Conv2d(40, 76, 5, padding=2, groups=2),
        nn.Conv2d(40, 3, 3),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(40, 64, 3)),
    )
    x = torch.randn(2, 3, 11, 14)
    assert_alike(compiled(model)(x), model(x), 1e-5)
    assert kinds_of_step(model).count("FloatConvolution") == 6
    assert [(site.name, site.reason) for site in qcompile.explain(model).sites][1:] == [
        ("layers.0.0", "a depthwise layer stays in float"),
        ("layers.1", "a depthwise layer stays in float"),
        ("layers.2", "a grouped layer stays in float"),
        ("layers.3", "too small to gain (3 x 360)"),
        ("layers.4", "the weight is computed in each call"),
    ]


def test_a_mobile_block_is_one_step_for_each_convolution():
    block = nn.Sequential(
        *(nn.Conv2d(40, 128, 1), batch_norm(128), nn.ReLU6(inplace=True)),
        *(nn.Conv2d(128, 128, 3, padding=1, groups=128), batch_norm(128), nn.Hardswish(True)),
        *(nn.Conv2d(128, 40, 1), batch_norm(40)),
    )
    model, x = (
        branches(Apply(lambda m, x: x + m.block(x), block=block)),
        torch.randn(1, 3, 9, 9) * 9,
    )
    assert_alike(compiled(model)(x), model(x), 0.015)
    assert kinds_of_step(model)[1:-1] == ["FloatConvolution", "Convolution"] * 2


def test_tiny_inputs_stay_right_and_the_thread_keeps_its_denormals():
    model, x = after_stem(nn.Conv2d(40, 32, 3, bias=False)), torch.randn(1, 3, 6, 6) * 1e-30
    model[0].bias.zero_()
    assert_alike([compiled(model)(x)], [model(x)], 0.015)
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_pooling_norms_and_arithmetic_keep_channels_last():
    scale = torch.rand(40, 1, 1)
    model = branches(
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d((2, 3), dilation=2),
        nn.AvgPool2d(3, 1, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.Sequential(nn.GroupNorm(8, 40), nn.GELU()),
        nn.GroupNorm(40, 40, affine=False),
        nn.Sequential(batch_norm(40), nn.ReLU()),
        Apply(lambda _, x: x * x.mean((2, 3), keepdim=True).sigmoid() + scale),
        Apply(lambda _, x: torch.cat([x, x.amax(1, keepdim=True)], 1)),
        Apply(lambda _, x: x.mean((-2, -1))),
    )
    x = torch.randn(3, 3, 17, 12) + 20
    assert_alike(compiled(model)(x), model(x), 2e-5)
    kinds = kinds_of_step(model)
    assert (kinds.count("Pooling"), kinds.count("ChannelNorm")) == (5, 3)
    assert not calls_as_written(model)


@pytest.mark.parametrize("dynamic", [False, True])
def test_slices_of_channels_and_positions_need_no_copy(dynamic):
    def forward(m, x):
        low, high = m.stem(x).chunk(2, 1)
        return m.layer(m.layer(low)[:, :, 1:-1] + high[..., 2:-2]).mean(2)

    model = Apply(forward, stem=after_stem(channels=80, dimensions=1), layer=nn.Conv1d(40, 40, 3))
    x = torch.randn(2, 3, 19)
    assert error(compiled(model, dynamic, **FLOAT)(x), model(x)) < 1e-5
    assert kinds_of_step(model)[1:] == [
        *["FloatConvolution"] * 2, "Elementwise", "FloatConvolution", "Reduce",
    ]  # fmt: skip


def test_upsampling_stays_between_two_programs_with_no_change_of_layout():
    model = after_stem(nn.Upsample(scale_factor=2), nn.Conv2d(40, 21, 1), nn.MaxPool2d(2))
    x = torch.randn(2, 3, 7, 11)
    assert_alike([compiled(model)(x)], [model(x)], 1e-5)
    assert kinds_of_step(model)[1:] == [*["FloatConvolution"] * 2, "Pooling", "Elementwise"]


def test_a_frozen_batch_norm_in_arithmetic_joins_its_convolution():
    def forward(m, x):
        return (m.layers(x) * m.scale.reshape(1, -1, 1, 1) + m.shift[:, None, None]).relu()

    layers = after_stem(nn.Conv2d(40, 64, 3))
    model = Apply(forward, layers=layers, scale=torch.rand(64), shift=torch.randn(64))
    x = torch.randn(1, 3, 8, 8)
    assert_alike([compiled(model)(x)], [model(x)], 0.015)
    assert kinds_of_step(model)[-2:] == ["Convolution", "Elementwise"]


def test_tokens_are_read_from_a_convolution_with_no_transposing_copy():
    def forward(m, x):
        return m.linear(m.norm(F.gelu(m.patches(x)).flatten(2).transpose(1, 2)))

    layers = {"norm": nn.LayerNorm(64), "linear": nn.Linear(64, 64)}
    model, x = Apply(forward, patches=nn.Conv2d(3, 64, 4, 4), **layers), torch.randn(2, 3, 16, 12)
    assert error(compiled(model)(x), model(x)) < 0.015
    assert kinds_of_step(model)[-2:] == ["FloatConvolution", "Linear"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_writes_and_unknown_operators_see_what_they_see_in_eager(layout):
    def forward(m, x):
        y = m.stem(x)
        before = m.layer(y)
        y[:, :5] = 1
        tokens = y.flatten(2).mT.contiguous()
        tokens.add_(3)
        grown = F.interpolate(m.layer(y), scale_factor=2)
        return before, y, tokens + 1, m.layer(grown.cumsum_(1)), m.layer(y[:, :, 1::2])

    model = Apply(forward, stem=after_stem(), layer=nn.Conv2d(40, 40, 3, padding=1))
    x = torch.randn(2, 3, 6, 5).contiguous(memory_format=layout)
    assert_alike(compiled(model, **FLOAT)(x), model(x), 1e-5)
    assert kinds_of_step(model).count("FloatConvolution") == 5


def test_an_image_has_the_same_bits_in_any_batch_and_on_any_threads():
    model = nn.Sequential(
        *resnet()[:6], nn.GroupNorm(4, 72), nn.Conv2d(72, 72, 3, groups=72)
    ).eval()
    fast, x, threads = compiled(model), torch.randn(4, 3, 120, 96), torch.get_num_threads()
    x[3, 0, 5, 5] = torch.nan
    alone = fast(x[1:2])
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            y = fast(x)
            assert torch.equal(y[1:2], alone)
            assert y.isfinite().all((1, 2, 3)).tolist() == [True, True, True, False]
    finally:
        torch.set_num_threads(threads)


def test_one_graph_serves_every_size_and_an_empty_batch():
    model = resnet()
    fast = compiled(model, dynamic=True)
    for sizes in ((2, 3, 40, 52), (5, 3, 33, 71)):
        x = torch.randn(sizes)
        assert error(fast(x), model(x)) < INT8_ERROR
    assert qcompile.explain(model).graphs == 1
    assert not calls_as_written(model)
    assert fast(x[:0]).shape == (0, 10)


def test_the_next_call_has_new_weights_and_statistics():
    model, x = resnet(), torch.randn(2, 3, 32, 32)
    fast = compiled(model)
    changes = [
        lambda: model[0].weight.data.mul_(2),
        lambda: model[4].body[0].weight.data.normal_(std=0.1),
        lambda: model[5].body[4].running_mean.sub_(2),
        lambda: (model.train()(x * 9), model.eval()),
    ]
    for change in changes:
        before = fast(x)
        change()
        assert error(fast(x), model(x)) < INT8_ERROR < error(before, model(x))
    assert qcompile.explain(model).graphs == 1


def test_batch_norm_in_training_mode_still_updates_its_statistics():
    model, x = after_stem(nn.Conv2d(40, 32, 3), nn.BatchNorm2d(32)).train(), torch.randn(2, 3, 9, 9)
    y = compiled(model)(x)
    assert model[2].running_mean.any()
    assert error(y, model(x)) < 0.015


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_types_give_eagers_dtype(autocast):
    model, x = resnet(), torch.randn(2, 3, 32, 32)
    expected = model(x)
    model, x = (model, x) if autocast else (model.bfloat16(), x.bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        y = compiled(model)(x)
    assert y.dtype is torch.bfloat16
    assert error(y, expected) < INT8_ERROR
    assert len(rewritten(model, "convolution")) == 6


def test_what_has_no_kernel_runs_as_written_with_its_reason():
    model = branches(
        nn.Conv2d(40, 64, 3),
        nn.Conv2d(40, 40, 3, groups=10),
        Apply(lambda m, x: m.layer(x[0]), layer=nn.Conv2d(40, 64, 3)),
        nn.ConvTranspose2d(40, 64, 3),
        Apply(lambda m, x: m.layer(x[:, :3]), layer=nn.Conv2d(3, 3, 3)),
    )
    x = torch.randn(2, 3, 7, 7)
    assert_alike(compiled(model, skip="layers.0")(x), model(x), 1e-5)
    assert [(site.kernel, site.reason) for site in qcompile.explain(model).sites[1:]] == [
        (None, "matches skip"),
        (None, "needs 8 outputs to a group, got 4"),
        (None, "the input has no batch dimension"),
        (None, "it has too few channels to gain"),
        (None, "no graph has seen it in a plain 1-D or 2-D convolution"),
    ]


def test_an_audit_measures_each_convolution_alone():
    report = qcompile.audit(resnet(), torch.randn(2, 3, 32, 32))
    stem, *others = (site.error for site in report.sites if site.kind == "convolution")
    assert stem < 1e-5
    assert all(1e-3 < found < 0.02 for found in others)


def test_an_exported_network_has_the_compiled_bits_at_another_size(tmp_path, monkeypatch):
    model, x = resnet(), torch.randn(3, 3, 50, 41)
    torch.export.save(qcompile.export(model, (torch.randn(2, 3, 40, 48),)), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert torch.equal(y := program.module()(x), compiled(model)(x))
    assert sum(x.nbytes for x in program.state_dict.values()) < 0.5 * sum(
        x.nbytes for x in model.parameters()
    )
    monkeypatch.setattr(operator, "provider_for", lambda _: REFERENCE)
    assert error(program.module()(x), y) < 2e-3


@pytest.mark.filterwarnings("error:The weights have changed")
@pytest.mark.parametrize("weight_dtype", ["int8", "int4"])
def test_a_saved_network_is_small_loads_with_its_bits_and_still_learns(tmp_path, weight_dtype):
    sizes = {"depths": [1, 1], "hidden_sizes": [64, 128], "layer_type": "basic", "num_channels": 32}
    model, x = (
        transformers.ResNetModel(transformers.ResNetConfig(**sizes)),
        torch.randn(2, 32, 24, 24),
    )
    expected = qcompile.compile(model.eval(), weight_dtype=weight_dtype)(x)[0]
    qcompile.save(model, tmp_path)
    stem = model.embedder.embedder.convolution.weight.nbytes
    rest = sum(x.nbytes for x in model.parameters()) - stem
    assert stem < (tmp_path / "qcompile.safetensors").stat().st_size < stem + 0.3 * rest
    loaded = qcompile.load(tmp_path)
    assert torch.equal(loaded(x)[0], expected)
    assert error(as_written(loaded, x)[0], expected) < INT8_ERROR
    assert [site.format for site in rewritten(loaded, "convolution")] == ["float", *["w8a8"] * 5]
    loaded.encoder.stages[1].layers[0].layer[0].convolution.weight.neg_()
    assert error(loaded(x)[0], as_written(loaded, x)[0]) < INT8_ERROR
