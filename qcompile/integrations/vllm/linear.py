"""Linear layers."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)

from . import products
from .layerwise import loading_lazily, take_new_weights
from .packing import Packer


class LinearMethod(LinearMethodBase):
    uses_meta_device = True

    def __init__(self, packer: Packer) -> None:
        self.packer = packer
        # Not a base class, since vLLM reads the float weight of a layer that has such a method.
        self._in_float = UnquantizedLinearMethod()
        self._names: list[str] = []

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int],
        *args: Any, **kwargs: Any,
    ) -> None:  # fmt: skip
        self._sizes = [size for size in output_partition_sizes if size]
        with loading_lazily(layer):
            self._in_float.create_weights(
                layer, input_size_per_partition, output_partition_sizes, *args, **kwargs
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        if not take_new_weights(layer):
            return
        self.packer.count_load()
        weight = layer.weight.data
        # Latent attention reads such a layer's weight, and a convolution's has three dimensions.
        if getattr(layer, "_cpu_skip_gemm_dispatch", False) or weight.dim() != 2:
            self.packer.leave_in_float("the model reads its weight")
        elif packed := self.packer.pack(weight.split(self._sizes)):
            self._key = products.key_for(self.packer.kernels)
            self._names = [f"packed_weight_{index}" for index in range(len(packed))]
            # An empty weight is what vLLM's own CPU kernels leave. Models read its dtype.
            parts = zip(["weight", *self._names], [weight.new_empty(0), *packed], strict=True)
            for name, part in parts:
                setattr(layer, name, nn.Parameter(part, requires_grad=False))
        if not self._names:
            self._in_float.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if not self._names:
            return self._in_float.apply(layer, x, bias)
        weights = [getattr(layer, name) for name in self._names]
        return products.multiply(x, weights, bias, sum(self._sizes), self._key)


register_weight_loader_v2_supported_method(LinearMethod)
