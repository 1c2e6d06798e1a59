"""The plugin behind `sglang serve --quantization bittile`. SGLang finds it through its entry point."""


def register() -> None:
    """SGLang calls this in each of its processes."""
    from sglang.srt.arg_groups.choices import add_quantization_method_choices
    from sglang.srt.arg_groups.model_override_base import register_model_override_predicate
    from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from bittile.sglang._config import BittileConfig, architecture, no_runner
    from bittile.sglang._updates import through_ipc

    if "bittile" not in QUANTIZATION_METHODS:
        # First, since some methods claim their checkpoints whatever the user asked for.
        methods = {"bittile": BittileConfig, **QUANTIZATION_METHODS}
        QUANTIZATION_METHODS.clear()
        QUANTIZATION_METHODS.update(methods)
        add_quantization_method_choices(["bittile"])
        WEIGHT_LOADER_V2_SUPPORTED.append("BittileLinearMethod")
        HookRegistry.register("sglang.srt.model_loader.utils.get_model_architecture", architecture, HookType.AROUND)
        # These come after the models' own.
        register_model_override_predicate("GptOssForCausalLM".__eq__)(no_runner)
        updater = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
        HookRegistry.register(f"{updater}.update_weights_from_ipc", through_ipc, HookType.AROUND)
