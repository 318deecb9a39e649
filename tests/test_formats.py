"""The table of code types."""

import copy
import pickle

import pytest
import torch
from support import error, rewritten, tiny
from transformers import LlamaForCausalLM

import qcompile
from qcompile.formats.format import CodeType
from qcompile.formats.groups import step_for
from qcompile.formats.table import CODE_TYPES, parse_format
from qcompile.kernels import registry

IDS = torch.arange(3, 27).view(2, 12)


class Int6(CodeType):
    name = weight_dtype = "int6"
    dtype = torch.int8
    label = "w6{}"

    def round_groups(self, groups, format):
        scales = step_for(groups, 31)
        return (groups / scales).round().to(self.dtype), scales, None


@pytest.fixture
def int6_row(monkeypatch):
    """As if the row had been in the table when qcompile was imported."""
    CODE_TYPES.append(Int6())
    monkeypatch.setattr(registry, "_KERNELS", registry.built_in_kernels())
    yield
    CODE_TYPES.pop()
    parse_format.cache_clear()
    registry.kernel_for.cache_clear()


def llama():
    torch.manual_seed(0)
    return tiny(LlamaForCausalLM, num_hidden_layers=1)


def test_one_class_and_one_row_give_a_format_that_compiles_saves_and_loads(int6_row, tmp_path):
    model = qcompile.compile(llama(), weight_dtype="int6")
    logits = model(IDS).logits
    assert [site.kernel for site in rewritten(model)] == ["aten_w6a8"] * 8
    # Of a normal row's 64 values the largest is 2.6 deviations, so each layer errs by 2.4%.
    assert 0.02 < error(logits, llama()(IDS).logits) < 0.06

    qcompile.save(model, tmp_path)
    loaded = qcompile.load(tmp_path)
    assert torch.equal(loaded(IDS).logits, logits)
    assert [site.kernel for site in rewritten(loaded)] == ["aten_w6a8"] * 8
    assert loaded.lm_head.format == "int6,0,float32,plain,conditioned"

    for source in (model, loaded):
        with pytest.raises(ValueError, match=r"compressed-tensors cannot hold.*int6"):
            qcompile.save(source, tmp_path / "other", format="compressed-tensors")


def test_a_format_with_no_row_is_refused_by_name():
    with pytest.raises(ValueError, match="'int6' is an unknown type of code"):
        parse_format("int6,0,float32,plain")
    with pytest.raises(ValueError, match="use int8, int4, fp8 or float"):
        qcompile.Config(weight_dtype="int6")


@pytest.mark.parametrize("code_type", CODE_TYPES, ids=lambda code_type: code_type.name)
def test_a_format_equals_its_copies_and_its_parsed_string(code_type):
    format = code_type.choose_format(None, 64)
    twins = copy.deepcopy(format), pickle.loads(pickle.dumps(format)), parse_format(str(format))
    assert set(twins) == {format}
    assert CODE_TYPES.count(code_type) == 1
