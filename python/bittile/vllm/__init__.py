"""The plugin behind `vllm serve MODEL --quantization bittile`. vLLM finds it through its entry point."""


def register() -> None:
    """vLLM calls this in each of its processes."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from bittile.vllm._config import BittileConfig

    register_quantization_config("bittile")(BittileConfig)
