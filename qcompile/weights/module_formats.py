"""The format of each linear module, for the features that see modules rather than graphs."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from ..config import Config
from ..formats import packing
from ..formats.format import Layout
from ..kernels.interface import refuse_to_quantize
from ..kernels.quantized import PackedKernel
from ..kernels.registry import kernel_for
from ..kernels.selection import format_for
from ..passes.graph.sites import LinearSite
from . import naming
from .linear_layers import LinearLayer


def chosen_layouts(
    model: nn.Module, layers: Mapping[str, LinearLayer], config: Config
) -> dict[str, Layout]:
    """By module path, for those of a model's linear layers that compiling would quantize."""
    layouts, aliases = {}, naming.tensor_names(model)
    for path, layer in layers.items():
        names = aliases.get(id(layer.weight), [f"{path}.weight"])
        # Compiling knows an adapter by the way its two layers connect, which no module shows.
        if "lora_" not in path and (layout := layout_for(model, layer.matrix, names, config)):
            layouts[path] = layout
    return layouts


def layout_for(
    model: nn.Module, matrix: Tensor, names: list[str], config: Config, groups: int = 0
) -> Layout | None:
    """None if the matrix stays in float. `names` are those of the parameter that it lies in.

    `groups` is that of a `LinearSite`.
    """
    options = config.for_device("cpu" if matrix.is_meta else matrix.device.type)
    out_features, in_features = matrix.shape
    site = LinearSite(in_features, out_features, weight_dtype=matrix.dtype, groups=groups)
    stays = refuse_to_quantize(site) or naming.is_skipped("linear", names, options.skip)
    if stays or options.weight_dtype == "float":
        return None
    is_output = naming.is_output_layer(model, model.get_parameter(names[0]), names)
    return Layout(
        format_for(replace(site, is_output_layer=is_output), options), out_features, in_features
    )


def round_and_pack(matrix: Tensor, layout: Layout) -> Tensor:
    """The very bits that a compiled model folds from this weight."""
    format, out_features, in_features = layout
    site = LinearSite(in_features, out_features, format=str(format), stored=True)
    if isinstance(kernel := kernel_for(site, matrix.device), PackedKernel):
        return kernel.round_to_nearest(matrix.detach())
    return packing.quantize_and_pack(matrix.detach(), format)
