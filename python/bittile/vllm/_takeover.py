"""Gives each layer of a claimed checkpoint bittile's method or vLLM's own.

Every vLLM process imports this file, whether or not it uses bittile, so the layers are imported only when needed.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from bittile import Error
from bittile._engines.config import Takeover
from bittile._engines.files import Files
from bittile._engines.formats import Declined, Format

# vLLM's handlers and level serve only the loggers under its name.
logger = init_logger("vllm.bittile")


class VllmTakeover(Takeover):
    packed_modules_mapping: dict[str, list[str]]
    _has_fused_qkv = False

    def maybe_update_config(self, model_name: str, hf_config: object = None, revision: str | None = None) -> None:
        super().maybe_update_config(model_name, hf_config=hf_config, revision=revision)  # type: ignore[misc]
        self.declarations.files = Files(functools.partial(_folder, model_name, revision))
        self._has_fused_qkv = getattr(hf_config, "attention_projection_layout", None) == "fused_qkv"

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:  # noqa: ANN401
        from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import _map_regex_target

        super().apply_vllm_mapper(hf_to_vllm_mapper)  # type: ignore[misc]
        self.declarations.rename(hf_to_vllm_mapper.apply_list, lambda own: _map_regex_target(own, hf_to_vllm_mapper))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        from bittile.vllm._linear import BittileLinearMethod
        from bittile.vllm._moe import BittileMoEMethod

        if isinstance(layer, VocabParallelEmbedding | RoutedExperts):
            self._expect_no_rotation(layer, prefix)
        if not isinstance(layer, LinearBase | RoutedExperts) or not self._is_quantized(layer, prefix):
            return self._own_method(layer, prefix)
        kind = BittileLinearMethod if isinstance(layer, LinearBase) else BittileMoEMethod
        try:
            method = kind(self, layer, prefix)
        except Declined as reason:
            return self._fallback(layer, prefix, reason)
        if not torch.cuda.is_available():
            logger.warning_once("There is no GPU, so bittile's kernels run on its simulator, very slowly.")
        return method

    def format_of_linear(self, layer: torch.nn.Module, prefix: str) -> Format:
        own: Any = self
        if own.get_name() == "quark" and own.input_rotation_sizes:
            raise Declined("Quark's rotation of inputs at run time is not supported")
        format = self.declarations.of_linear(prefix, self.packed_modules_mapping, layer.params_dtype)  # type: ignore[arg-type]
        # DeepSeek-V4.1 names these scales as MXFP8's, and may reorder the rows that they belong to.
        if own.get_name() == "deepseek_v4_fp8" and format.block == [32, 32] and own.is_scale_e8m0:
            return format.in_mx_groups()
        return format

    def is_one_part(self, prefix: str, format: Format) -> bool:
        """MiMo's loader makes each rank one matrix, whose blocks run on from Q into K and V."""
        return self._has_fused_qkv and prefix.endswith(".qkv_proj") and format.block is not None

    def format_of_experts(self, layer: torch.nn.Module, prefix: str, projections: Sequence[str]) -> Format:
        own: Any = self
        declarations = self.declarations
        if own.get_name() == "deepseek_v4_fp8":
            # The type is in the model's config, and a draft model's experts go by another name there.
            is_nvfp4 = own.expert_dtype == "fp4" and own.moe_quant_algo == "NVFP4"
            is_nvfp4 &= not hasattr(own, "_is_nvfp4_expert_layer") or own._is_nvfp4_expert_layer(prefix)
            keys = {"moe_quant_algo": "NVFP4" if is_nvfp4 else None, "quantized_layers": None, "ignore": None}
            declarations = declarations.changed(expert_dtype=own.expert_dtype, **keys)
        format = declarations.of_experts(prefix, projections, layer.params_dtype)  # type: ignore[arg-type]
        if own.get_name() == "modelopt_mixed" and format.block:
            return dataclasses.replace(format, scales_name="weight_scale_inv")
        return format

    def _fallback(self, layer: torch.nn.Module, prefix: str, reason: Declined) -> QuantizeMethodBase | None:
        method, files = self._own_method(layer, prefix), self.declarations.files
        # Where bittile cannot read the files, it takes no layer.
        if hasattr(method, "input_tfms") and files is not None and files.is_readable:
            from bittile.vllm import _rotations

            if fault := _rotations.why_wrong(method, self, layer, prefix, files):
                raise Error(f"{prefix} is rotated, vLLM's own method {fault}, and bittile cannot run it: {reason}")
            _rotations.bring_matrices(method, files)
        self.declarations.report(logger, prefix, reason)
        return method

    def _expect_no_rotation(self, layer: torch.nn.Module, prefix: str) -> None:
        """vLLM rotates only around its linear layers, and would pass over that of a head or of plain experts."""
        for name in self.declarations.rotated_plain():
            # A base model's names lack the first step.
            if f"{name}.".startswith((f"{prefix}.", f"{prefix.partition('.')[2]}.")):
                raise Error(f"{name} is rotated at run time, which is not supported in a {type(layer).__name__}")

    def _own_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def _is_quantized(self, layer: torch.nn.Module, prefix: str) -> bool:
        """vLLM knows best, since it also looks at the checkpoint's tensors, and models add to its exclusions."""
        from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod
        from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

        # Having no kernel for the layer raises all kinds of errors. One that matters comes again if bittile declines.
        with contextlib.suppress(Exception), skip_checkpoint_backend_selection():
            method = self._own_method(layer, prefix)
            vars(layer).pop("scheme", None)
            return not isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod | None)
        return True


def _folder(model: str, revision: str | None) -> str:
    """Layers are made before vLLM fetches the weights, so this fetches them to where vLLM will look."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

    if os.path.isdir(model):
        return model
    loading = get_current_vllm_config().load_config
    if loading.load_format == "dummy":
        raise Declined("only the checkpoint's files describe it, and a dummy start does not fetch them")
    download_weights_from_hf(model, loading.download_dir, ["*.json"], revision)
    return str(download_weights_from_hf(model, loading.download_dir, ["*.safetensors"], revision))
