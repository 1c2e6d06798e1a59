"""The hooks by which transformers leaves some weights to bittile, and saves them with the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from bittile._native import Error
from bittile._transformers.modules import QuantizedExperts, QuantizedLinear

METHOD = "bittile"
# Of a saved model: its config, and the names of its tensors. Each layer's record has a version of its own.
VERSION = 1
# What each kind of module saves under the name of the weight that it replaces. Its shape fits no model, so a loader
# that does not know this method fails, instead of making up weights.
STAND_INS = {QuantizedLinear: "weight", QuantizedExperts: "down_proj"}


@register_quantization_config(METHOD)
class BittileConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The options of `from_pretrained` that a reload needs again."""

    def __init__(
        self,
        scheme: str | None = None,
        skip: Sequence[str] = (),
        description: dict[str, object] | None = None,
        version: int = VERSION,
        quant_method: str = METHOD,
        **unknown: object,
    ) -> None:
        if version != VERSION:
            raise Error(f"the saved model has version {version}, and this release of bittile reads {VERSION}")
        self.quant_method, self.version = quant_method, version
        self.scheme, self.skip, self.description = scheme, list(skip), description

    def skips(self, path: str) -> bool:
        return any(text in path for text in self.skip)


class Loading(BittileConfig):
    """Stands for `options` while transformers loads all but the weights of the `vacant` modules."""

    def __init__(self, options: BittileConfig, vacant: Sequence[str], has_own_names: bool) -> None:
        super().__init__(options.scheme, options.skip, options.description)
        self.vacant, self.has_own_names = list(vacant), has_own_names


@register_quantizer(METHOD)
class BittileQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True
    quantization_config: BittileConfig

    def is_serializable(self, *args: object, **kwargs: object) -> bool:
        return True

    def validate_environment(self, *args: object, **kwargs: object) -> None:
        if not isinstance(self.quantization_config, Loading):
            raise Error("this model's weights are packed by bittile; load it with bittile.from_pretrained")

    def _process_model_before_weight_loading(self, model: torch.nn.Module, **kwargs: object) -> None:
        for path in getattr(self.quantization_config, "vacant", ()):
            vacate(model.get_submodule(path))

    def update_weight_conversions(self, conversions: list[object], *args: object, **kwargs: object) -> list[object]:
        return [] if getattr(self.quantization_config, "has_own_names", False) else conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: object) -> None:  # noqa: ANN401
        own = self.quantization_config
        model.config.quantization_config = BittileConfig(own.scheme, own.skip, own.description)
        self.quantization_config = model.config.quantization_config

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:  # noqa: ANN401
        # The checkpoint's names are those of tensors that are gone, so everything is saved under the model's own.
        model._weight_conversions = []
        state: dict[str, torch.Tensor] = model.state_dict()
        for path, module in model.named_modules():
            if type(module) in STAND_INS:
                state[f"{path}.{STAND_INS[type(module)]}"] = torch.zeros(1, dtype=module.dtype, device="cpu")
        return state, {}


def vacate(module: torch.nn.Module) -> None:
    """Takes a module's parameters out of its state. They stay as attributes with no memory, for its initializer."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, parameter.detach().to("meta"))
