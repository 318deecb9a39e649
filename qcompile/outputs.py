"""What an exported program returns in the place of a model's own result class."""

from collections import OrderedDict
from typing import Any

from torch.utils import _pytree as pytree


class Outputs(OrderedDict[str, Any]):
    """Read by name, attribute or position, as transformers' results are, without that library."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


pytree.register_pytree_node(
    Outputs,
    lambda outputs: (list(outputs.values()), list(outputs)),
    lambda values, names: Outputs(zip(names, values, strict=True)),
    serialized_type_name="qcompile.Outputs",
    flatten_with_keys_fn=lambda outputs: (
        [(pytree.MappingKey(name), value) for name, value in outputs.items()],
        list(outputs),
    ),
)
