"""`qcompile.calibrate`."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from ..config import Config
from ..torch_internals.dynamo import unwrap
from ..weights.calibrating import find_calibrations
from .forward import suspended
from .in_place import compile, uncompile

Model = TypeVar("Model", bound=nn.Module)


def calibrate(model: Model, batches: Iterable[Any], **options: Any) -> Model:
    """Compiles the model in place, with calibrated weights. Its float weights do not change.

    A batch is a tensor, a tuple of arguments, or a mapping of keyword arguments.
    """
    options = {"weight_dtype": "int4"} | options
    if (config := Config(**options)).weight_dtype != "int4":
        raise ValueError(f'only weight_dtype="int4" is calibrated, got "{config.weight_dtype}"')
    with suspended():
        found = find_calibrations(unwrap(model), batches, config)
    uncompile(model)
    for (layer, name), calibration in found.items():
        calibration.attach(layer, name)
    return compile(model, **options)
