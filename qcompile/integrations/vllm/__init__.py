"""qcompile as a quantization method of vLLM's.

Every process of vLLM calls `register`, so the rest is imported only once the method is used.
"""


def register() -> None:
    """The entry point."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .settings import METHOD, Settings

    register_quantization_config(METHOD)(Settings)
