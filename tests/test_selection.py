"""Which kernel a site gets, on devices that need not be present, and the kernel-config hash."""

import dataclasses
import itertools
from pathlib import Path

import pytest
import torch
from support import INT8_ERROR, compiled, error, mlp, rewritten, run_python, tiny
from transformers import LlamaForCausalLM

import qcompile
from qcompile.config import INSTRUCTION_SETS, Config
from qcompile.kernels import registry
from qcompile.kernels.interface import FLOATS, Device
from qcompile.kernels.quantized import SCHEMES
from qcompile.kernels.selection import select
from qcompile.messages import table
from qcompile.passes.graph.sites import LinearSite


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_KERNELS", registry.all_kernels())


def report(**options):
    model = qcompile.compile(mlp(), **options)
    model(torch.randn(5, 64))
    return qcompile.explain(model)


@pytest.mark.parametrize("options", [{"kernels": ["aten*"]}, {"disabled_kernels": "CPU"}])
def test_a_kernel_that_the_user_refused_says_disabled(options):
    site = report(**options).sites[0]
    assert site.kernel == "aten_w8a8"
    assert "disabled" in site.rejected["cpu_w8a8_portable"]


def test_kernels_sets_the_order():
    assert report(kernels="*portable, cpu").sites[0].kernel == "cpu_w8a8_portable"


def test_a_choice_that_leaves_no_kernel_lists_every_reason():
    with pytest.raises(
        ValueError, match=r"(?s)cpu_w8a8_portable: disabled.*aten_float: implements"
    ):
        report(kernels=["aten_float"])


def test_a_misspelled_kernel_names_the_nearest():
    with pytest.raises(ValueError, match="aten_w8a8"):
        qcompile.compile(mlp(), kernels=["aten_w8a9"])


def test_a_third_party_kernel_gets_its_own_constant_once():
    prepared = []

    class Doubling(qcompile.Kernel):
        name = "mine"

        def can_implement(self, site):
            return None if site.in_features == 64 else "needs 64 channels"

        def prepare(self, weight):
            prepared.append(weight.shape)
            return {"twice": 2 * weight}

        def __call__(self, x, constant, bias):
            return x @ constant["twice"].T / 2 + bias

    qcompile.register_kernel(Doubling())
    model = mlp()
    for x in (torch.randn(5, 64), torch.randn(7, 64)):
        assert error(compiled(model)(x), model(x)) < INT8_ERROR
    first, second = rewritten(model)
    assert (first.kernel, second.rejected["mine"]) == ("mine", "needs 64 channels")
    assert prepared == [(128, 64)]


def test_aten_takes_over_if_the_native_module_does_not_load():
    code = """
        import sys
        sys.modules["qcompile.kernels.cpu._native"] = None
        import qcompile, torch
        model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(5, 64)
        with torch.no_grad():
            expected = model(x)
            assert 0 < (qcompile.compile(model)(x) - expected).norm() < 0.02 * expected.norm()
        print(qcompile.explain(model))
    """
    printed = run_python(code)
    assert "aten_w8a8" in printed
    assert "the native module did not load" in printed


# For each hashed field: options under which it is in use, and another value.
HASHED = {
    "weight_dtype": ({}, "fp8"),
    "activation_scheme": ({}, "none"),
    "attention_dtype": ({}, "float"),
    "group_size": ({"weight_dtype": "int4"}, 64),
    "kv_cache_dtype": ({}, "int8"),
}
EXCUSED = {
    "skip": "decides which sites have a kernel, and those kernels are hashed",
    "kernels": "acts through the name of the chosen kernel",
    "disabled_kernels": "acts through the name of the chosen kernel",
    "isa": "acts through the name of the chosen kernel",
    "per_device": "is resolved into the other fields first",
    "max_model_len": "sizes the cache",
    "max_draft_tokens": "sizes a step",
    "max_num_batched_tokens": "sizes a step",
    "quantize_training": "decides when kernels run, not what they give",
    "cache_dir": "decides where constants are kept",
    "disable": "leaves no kernel",
    "log": "only prints",
}


def test_every_field_is_hashed_or_excused():
    assert {field.name for field in dataclasses.fields(Config)} == HASHED.keys() ^ EXCUSED.keys()


@pytest.mark.parametrize("name", HASHED)
def test_a_policy_in_use_changes_the_hash(name):
    def config_hash(**options):
        model = tiny(LlamaForCausalLM, num_hidden_layers=1, head_dim=16)
        qcompile.compile(model, **options).generate(torch.arange(5)[None], max_new_tokens=1)
        return qcompile.explain(model).config_hash

    options, other = HASHED[name]
    assert config_hash(**options) != config_hash(**options, **{name: other})


def test_a_policy_that_no_site_uses_leaves_the_hash(monkeypatch, tmp_path):
    expected = report().config_hash
    monkeypatch.setenv("QCOMPILE_XLA_WEIGHT_DTYPE", "fp8")
    unused = {"group_size": 32, "attention_dtype": "float", "kv_cache_dtype": "int8"}
    assert report(**unused, cache_dir=tmp_path).config_hash == expected


def test_the_hash_is_pinned():
    assert report(kernels=["cpu_w8a8_portable"]).config_hash == "184978e69c61f9a0"


LIBRARIES = {"torch": "2.8.0", "triton": "3.4.0", "torch_xla": "2.8.1", "jax": "0.6.2"}
LIBRARIES["intel_extension_for_pytorch"] = "2.8.0"
DEVICES = {
    **{isa: Device("cpu", instruction_sets=(isa, "portable")) for isa in INSTRUCTION_SETS},
    "no native module": Device("cpu", native_error="absent"),
    **{f"sm{n}": Device("cuda", capability=divmod(n, 10)) for n in (70, 75, 80, 86, 89, 90)},
    **{name: Device("cuda", name) for name in ("gfx942", "gfx1100")},
    "Apple GPU": Device("mps"),
    **{name: Device("xla", name) for name in ("TPU v5 lite", "TPU v5p", "TPU v6 lite", "cpu")},
    "Intel GPU": Device("xpu", "Arc", libraries={"intel_extension_for_pytorch": "2.8.10+xpu"}),
    "Intel GPU, torch 2.13": Device("xpu", "Arc", libraries={"torch": "2.13.0+xpu"}),
}


def route(device, dtype=torch.float16, libraries=LIBRARIES, **options):
    device = dataclasses.replace(DEVICES[device], libraries=libraries | DEVICES[device].libraries)
    site, config = LinearSite(4096, 4096, dtype, dtype), Config(**options).for_device(device.type)
    return select(site, config, device, registry.all_kernels())


def test_the_route_of_every_format_dtype_and_device_is_pinned():
    rows = [["device", "weight_dtype", "activation_scheme", "float32", "bfloat16", "float16"]]
    for device, weights, scheme in itertools.product(DEVICES, ("int8", "int4", "fp8"), SCHEMES):
        options = {"weight_dtype": weights, "activation_scheme": scheme}
        kernels = (route(device, dtype, **options).kernel for dtype in FLOATS)
        rows.append([device, weights, scheme, *(k.name if k else "-" for k in kernels)])
    assert table(rows) == Path(__file__).with_name("routes.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("device", "settings", "reason"),
    [
        ("sm70", {"dtype": torch.bfloat16, "weight_dtype": "fp8"}, "needs float16 activations"),
        ("sm90", {"libraries": {"torch": "2.8.0"}}, "needs triton 3.4 or later; install"),
        ("sm90", {"libraries": LIBRARIES | {"triton": "3.1.0"}}, "got 3.1.0; install"),
        ("TPU v5p", {"libraries": LIBRARIES | {"torch": "2.13.0+cpu"}}, "install torch==2.8.*"),
        ("Intel GPU, torch 2.13", {"weight_dtype": "int4"}, "needs a +xpu build"),
    ],
)
def test_a_refusal_says_what_is_missing(device, settings, reason):
    found = route(device, **settings)
    assert found.kernel is None
    assert reason in list(found.rejected.values())[-1]


def test_naming_a_provider_that_is_not_installed_says_what_to_install():
    with pytest.raises(ValueError, match=r"ipex_w8a16: needs intel_extension_for_pytorch"):
        route("avx2", libraries={"torch": "2.8.0"}, kernels="ipex")
