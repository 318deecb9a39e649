"""What steering needs of Dynamo, and the tables of a module."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qcompile.torch_internals import modules, steering


def loop(x, times):
    raise AssertionError("it is traced")


def first(results):
    return results[0]


@torch.library.custom_op("steering_test::scale", mutates_args=())
def scale(description: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors[0] * int(description)]


scale.register_fake(lambda description, tensors: [torch.empty_like(tensors[0])])


class Guide:
    has_read_sizes = False

    def stand_in_for(self, module):
        return ("other",) if "other" in vars(module) else ()

    def is_opaque(self, function):
        return function is loop

    def opaque(self, function, args, kwargs):
        return steering.Opaque(torch.ops.steering_test.scale.default, str(args[1]), args[:1], first)

    def sizes_to_fix(self, question):
        return list(question.free_symbols)

    def on_sizes_from_values(self):
        self.has_read_sizes = True


def test_a_guide_steers_modules_functions_and_sizes():
    layer, guide, graphs = nn.Tanh(), Guide(), []
    vars(layer)["other"] = nn.ReLU()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    def run(x):
        return loop(layer(x), 3) if len(x) > 2 else x

    with steering.steered_by(guide):
        for x in (torch.randn(5), torch.randn(6)):
            assert torch.equal(run(x), 3 * x.relu())
        assert (len(graphs), guide.has_read_sizes) == (2, False)
        torch.compile(lambda x: x.tolist(), backend="eager")(torch.arange(2))
    assert guide.has_read_sizes


def test_without_a_guide_dynamo_is_as_before():
    with steering.steered_by(Guide()):
        layer, x = nn.Tanh(), torch.randn(5)
    vars(layer)["other"] = nn.ReLU()
    assert torch.equal(torch.compile(lambda x: layer(x), backend="eager")(x), x.tanh())


def test_hooks_and_modes_are_where_they_are_looked_for():
    layer = nn.Tanh()
    hooks = layer.register_forward_pre_hook(print), layer.register_forward_hook(print)
    assert [list(vars(layer)[table]) for table in modules.HOOKS] == [[x.id] for x in hooks]
    with nn.modules.module.register_module_forward_hook(print):
        assert any(modules.global_hooks())
    with TorchFunctionMode() as mode:
        assert modules.innermost_mode() is mode
        with modules.outside_innermost_mode():
            assert modules.innermost_mode() is None
