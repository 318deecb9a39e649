"""Options and environment variables."""

import dataclasses
import logging
import re
from pathlib import Path

import pytest
import torch
from support import compiled, mlp, rewritten

import qcompile
from qcompile import Config
from qcompile.config import OPTIONS, VARIABLES


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("WEIGHT_DTYPE", " FLOAT ", "float"),
        ("WEIGHT_DTYPE", "INT8", "int8"),
        ("WEIGHT_DTYPE", "", "int8"),
        ("WEIGHT_DTYPE", '"float"\r', "float"),
        ("KV_CACHE_DTYPE", "FP8", "fp8_e4m3"),
        ("KV_CACHE_DTYPE", "fp8-e5m2", "fp8_e5m2"),
        ("DISABLE", " true", True),
        ("DISABLE", "1", True),
        ("DISABLE", "off", False),
        ("SKIP", "a, b", ("a", "b")),
        ("SKIP", "lm_head,", ("lm_head",)),
        ("MAX_MODEL_LEN", " 4096", 4096),
        ("CACHE_DIR", "~/cache", Path("~/cache").expanduser()),
        ("ISA", "AVX2", "avx2"),
    ],
)
def test_values_are_read_as_people_type_them(variable, text, expected, monkeypatch):
    monkeypatch.setenv(f"QCOMPILE_{variable}", text)
    assert getattr(Config(), variable.lower()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_dtpye": "int8"}, "did you mean weight_dtype"),
        ({"activation_scheme": "dinamic"}, "did you mean dynamic"),
        ({"kv_cache_dtype": "fp4"}, "use auto, int8, fp8, fp8_e4m3 or fp8_e5m2"),
        ({"max_model_len": "4,096"}, "whole number"),
        ({"max_model_len": 0}, "positive"),
        ({"skip": "['a', 'b']"}, "without brackets"),
        ({"kernels": "atten_w8a8"}, "did you mean aten_w8a8"),
    ],
)
def test_a_wrong_option_names_the_nearest(options, message):
    with pytest.raises(ValueError, match=message):
        qcompile.compile(mlp(), **options)


def test_a_wrong_variable_names_the_nearest(monkeypatch):
    monkeypatch.setenv("QCOMPILE_WEIGHT_TYPE", "int8")
    with pytest.warns(UserWarning, match="did you mean QCOMPILE_WEIGHT_DTYPE"):
        Config()
    monkeypatch.delenv("QCOMPILE_WEIGHT_TYPE")
    monkeypatch.setenv("QCOMPILE_CPU_WEIGHT_DTYPE", "int7")
    with pytest.raises(ValueError, match='QCOMPILE_CPU_WEIGHT_DTYPE="int7" is not supported'):
        Config()


def test_an_argument_beats_a_twin_which_beats_the_generic_variable(monkeypatch):
    monkeypatch.setenv("QCOMPILE_SKIP", "generic")
    monkeypatch.setenv("QCOMPILE_CPU_SKIP", "twin")
    assert Config().for_device("cuda").skip == ("generic",)
    assert Config().for_device("cpu").skip == ("twin",)
    assert Config(skip="argument").for_device("cpu").skip == ("argument",)


def test_a_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().weight_dtype = "float"


def test_models_keep_the_config_that_they_were_compiled_with(monkeypatch):
    first = qcompile.compile(mlp())
    monkeypatch.setenv("QCOMPILE_ACTIVATION_SCHEME", "none")
    second = qcompile.compile(mlp())
    for model, format in ((first, "w8a8"), (second, "w8a16"), (first, "w8a8")):
        model(torch.randn(5, 64))
        assert {site.format for site in rewritten(model)} == {format}


def test_two_wrappers_of_one_class_keep_their_options():
    first, second = compiled(mlp()), compiled(mlp(), activation_scheme="none")
    for model, format in ((first, "w8a8"), (second, "w8a16"), (first, "w8a8")):
        model(torch.randn(5, 64))
        assert {site.format for site in rewritten(model)} == {format}


def test_the_named_backend_reads_the_environment_once(monkeypatch):
    fast = compiled(mlp())
    fast(torch.randn(5, 64))
    monkeypatch.setenv("QCOMPILE_ACTIVATION_SCHEME", "none")
    fast(torch.randn(64))
    assert rewritten(fast)[0].format == "w8a8"
    torch.compiler.reset()
    fast(torch.randn(64))
    assert rewritten(fast)[0].format == "w8a16"


@pytest.mark.parametrize("speed_up", [compiled, qcompile.compile])
def test_disable_leaves_the_model_as_written(speed_up, monkeypatch):
    monkeypatch.setenv("QCOMPILE_DISABLE", "1")
    model, x = mlp(), torch.randn(5, 64)
    expected = model(x)
    assert torch.equal(speed_up(model)(x), expected)


def test_log_prints_the_report(monkeypatch, caplog):
    monkeypatch.setenv("QCOMPILE_LOG", "INFO")
    compiled(mlp())(torch.randn(5, 64))
    logging.getLogger("qcompile").setLevel(logging.NOTSET)
    assert "100.0% of weights quantized" in caplog.text


def test_isa_caps_the_kernel(monkeypatch):
    monkeypatch.setenv("QCOMPILE_ISA", "portable")
    model = qcompile.compile(mlp())
    model(torch.randn(5, 64))
    assert rewritten(model)[0].kernel == "cpu_w8a8_portable"


def test_skip_leaves_a_layer_in_float_and_reports_a_stray_glob():
    model = qcompile.compile(mlp(), skip=["2", "head*"])
    with pytest.warns(UserWarning, match=r'skip="head\*" matches no module'):
        model(torch.randn(5, 64))
    assert [site.name for site in rewritten(model)] == ["0"]
    assert "head*" in str(qcompile.explain(model))


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"dynamic": True}])
def test_torch_compiles_own_arguments_are_accepted(settings):
    model = mlp()
    torch.compile(model, backend="qcompile", **settings)(torch.randn(5, 64))
    assert len(rewritten(model)) == 2


def test_the_reference_lists_each_option_with_its_default():
    text = (Path(__file__).parents[1] / "docs" / "options.md").read_text().split("## Reports")[0]
    rows = dict(re.findall(r"^\| `([a-z_]+)` \| (.+?) \|", text, re.MULTILINE))
    assert tuple(rows) == OPTIONS
    for name, documented in rows.items():
        default = getattr(Config(), name)
        assert documented == ("unset" if default in (None, ()) else f"`{default}`")
    alone = {variable for variable, (_, name) in VARIABLES.items() if name not in OPTIONS}
    assert set(re.findall(r"^\| `(QCOMPILE_\w+)` \|", text, re.MULTILINE)) == alone
