"""Reads and writes quantized checkpoints."""

from ..messages import require

require("transformers", "reading or writing a checkpoint")
