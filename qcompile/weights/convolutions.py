"""Which modules are convolutions that compiling would round, for saving and loading."""

from torch import Tensor, nn

_PLAIN = (nn.Conv1d.forward, nn.Conv2d.forward)


def rounded_convolutions(model: nn.Module) -> dict[str, nn.Module]:
    """By module path. One that is left out is saved in float, which changes no result.

    Only a graph can tell which layers see the raw input. So a convolution counts if an earlier
    layer gives as many channels as it takes.
    """
    found, given = {}, set[int]()
    for path, module in model.named_modules(remove_duplicate=False):
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or weight.dim() < 2:
            continue
        if type(module).forward in _PLAIN and module.groups == 1 and weight.shape[1] in given:
            found[path] = module
        given.add(getattr(module, "out_features", weight.shape[isinstance(module, nn.Embedding)]))
    return found


def as_matrix(weight: Tensor) -> Tensor:
    """A row for each output, with each tap's channels in turn."""
    return weight.movedim(1, -1).flatten(1)


def from_matrix(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    return matrix.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
