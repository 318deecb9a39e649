"""llama.cpp's GGUF files."""

from ...messages import require

require("gguf", "reading a GGUF file")
