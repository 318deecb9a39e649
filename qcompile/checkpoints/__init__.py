"""Reads and writes quantized checkpoints."""

from ..optional import require

require("transformers", "reading or writing a checkpoint")
