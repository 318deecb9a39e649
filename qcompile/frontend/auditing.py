"""Measures each site's error on the user's own inputs."""

from typing import Any

import torch

from ..reports.explaining import explain
from ..reports.report import Report
from ..torch_internals.dynamo import is_torch_compiled, unwrap
from ..weights.binding import auditing
from ..weights.records import Record
from .forward import CompiledForward, is_compiled
from .in_place import config_of


def audit(model: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Calls the model once in float, and gives each kernel the same input as the site it replaces.

    A model that is not compiled is audited with the options it last ran under, or the defaults.
    """
    module = unwrap(model)
    run = model
    if not is_torch_compiled(model) and not is_compiled(model):
        run = CompiledForward(module, module, config_of(module))
    token = auditing.set(True)
    try:
        with torch.no_grad():
            run(*args, **kwargs)
        return explain(module)
    finally:
        auditing.reset(token)
        for record in Record.of(module):
            record.errors.clear()
