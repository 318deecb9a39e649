"""The format of each linear module, for the features that see modules rather than graphs."""

from torch import Tensor, nn

from ..config import Config
from ..formats import packing
from ..formats.format import Layout, choose_format
from ..kernels.interface import refuse_to_quantize
from ..kernels.quantized import PackedKernel
from ..kernels.registry import kernel_for
from ..passes.graph.sites import LinearSite
from . import naming
from .layers import float_matrix


def chosen_layouts(model: nn.Module, config: Config) -> dict[str, Layout]:
    """By module path, for the float layers that compiling would quantize."""
    layouts = {}
    for name, module in model.named_modules():
        if (matrix := float_matrix(module)) is None:
            continue
        options = config.for_device("cpu" if matrix.is_meta else matrix.device.type)
        (out_features, in_features), names = matrix.shape, [f"{name}.weight"]
        site = LinearSite(in_features, out_features, weight_dtype=matrix.dtype)
        stays = refuse_to_quantize(site) or naming.is_skipped("linear", names, options.skip)
        if options.weight_dtype != "float" and not stays and "lora_" not in name:
            is_output = naming.is_output_layer(model, module.get_parameter("weight"), names)
            format = choose_format(options.weight_dtype, options.group_size, in_features, is_output)
            layouts[name] = Layout(format, out_features, in_features)
    return layouts


def round_and_pack(matrix: Tensor, layout: Layout) -> Tensor:
    """The very bits that a compiled model folds from this weight."""
    format, out_features, in_features = layout
    site = LinearSite(in_features, out_features, format=str(format), stored=True)
    if isinstance(kernel := kernel_for(site, matrix.device), PackedKernel):
        return kernel.round_to_nearest(matrix.detach())
    return packing.quantize_and_pack(matrix.detach(), format)
