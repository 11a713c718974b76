"""Read a stable-worldmodel checkpoint: a `.pt` state dict beside a Hydra `config.json`.

The library's `load_pretrained` calls whatever `config.json` names, needs stable-pretraining for
LeWM's encoder, and rejects the parameter names of transformers 4. This reader does none of those.
"""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from adjepa_adapters.base import Adapter
from adjepa_bench import UsageError

_CONFIG_FILE = "config.json"
_LIBRARY_PREFIX = "stable_worldmodel.wm."
_LIBRARY_NAMES = frozenset(
    {"LeWM", "PLDM", "PreJEPA", "TDMPC2"}
    | {"Predictor", "CausalPredictor", "Embedder", "MLP", "create_backbone"}
)
_OTHER_TARGETS = frozenset(
    {f"torch.nn.{name}" for name in ("BatchNorm1d", "GELU", "Identity", "LayerNorm", "ModuleDict")}
    | {"transformers.ViTConfig", "transformers.ViTModel"}
)
_VIT_TARGET = "stable_pretraining.backbone.utils.vit_hf"
_VIT_SIZES = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12)}


@dataclass
class SwmConfig(Adapter.Config):
    """The flags of a stable-worldmodel adapter."""

    @staticmethod
    def list_checkpoint_files(path: Path) -> list[Path]:
        """Return the weights and the configuration. `path` is the weights or their directory."""
        weights = sorted(path.glob("*.pt")) if path.is_dir() else [path]
        if len(weights) != 1:
            raise UsageError(f"{path} has {len(weights)} .pt files. Set checkpoint to one of them")
        files = [weights[0], weights[0].with_name(_CONFIG_FILE)]
        for file in files:
            if not file.is_file():
                raise UsageError(f"no such file: {file}")
        return files


@contextmanager
def hide_loading_progress() -> Iterator[None]:
    """Hide the bar that transformers draws for each model, which would break the harness's own."""
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def make_vit(
    width: int, depth: int, heads: int, patch_size: int, image_size: int, **options: Any
) -> nn.Module:
    """Build an untrained `transformers.ViTModel` with no pooling layer."""
    from transformers import ViTConfig, ViTModel

    config = ViTConfig(
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        patch_size=patch_size,
        image_size=image_size,
    )
    return ViTModel(config, add_pooling_layer=False, **options)


def make_named_vit(size: str, pretrained: bool = False, **options: Any) -> nn.Module:
    """Build the encoder that `_VIT_TARGET` names. The checkpoint replaces any pretrained weight."""
    return make_vit(*_VIT_SIZES[size], **options)


def load_checkpoint(path: Path, network_class: type[nn.Module]) -> Any:
    """Build the network that a checkpoint describes, and load its weights.

    Raises:
        UsageError: A file is malformed, names code outside the allowlist, or holds another model.
    """
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    weights_path, config_path = SwmConfig.list_checkpoint_files(path)
    try:
        config = _check_targets(json.loads(config_path.read_bytes()))
        if not isinstance(config, dict) or "_target_" not in config:
            raise ValueError(f"{_CONFIG_FILE} has no _target_. Save the model's own Hydra node")
        with hide_loading_progress():
            network = instantiate(config)
        if not isinstance(network, network_class):
            raise ValueError(f"it holds a {type(network).__name__}, not a {network_class.__name__}")
        state = torch.load(weights_path, map_location="cpu", weights_only=True)
        with hide_loading_progress():
            network.load_state_dict(_rename_transformers_keys(network, state))
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{weights_path} is not a state dict. Save the model with the library's save_pretrained"
        ) from error
    except (InstantiationException, EOFError, OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise UsageError(f"cannot load the checkpoint {path}: {cause}") from error
    return network


def _check_targets(node: Any) -> Any:
    """Return `node` with our ViT builder in it. Raise `ValueError` if it could run other code."""
    if isinstance(node, list):
        return [_check_targets(item) for item in node]
    if isinstance(node, str) and "${" in node:
        raise ValueError(f"{_CONFIG_FILE} has the unresolved interpolation {node!r}")
    if not isinstance(node, dict):
        return node
    node = {key: _check_targets(value) for key, value in node.items()}
    if "_target_" not in node:
        return node
    target = str(node["_target_"])
    if target == _VIT_TARGET:
        return node | {"_target_": f"{__name__}.{make_named_vit.__name__}"}
    is_library = target.startswith(_LIBRARY_PREFIX) and target.rpartition(".")[2] in _LIBRARY_NAMES
    if not is_library and target not in _OTHER_TARGETS:
        raise ValueError(f"{_CONFIG_FILE} names {target}, which is not part of a supported model")
    return node


def _rename_transformers_keys(network: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with the parameter names of the installed transformers release."""
    from transformers import PreTrainedModel

    for name, module in network.named_children():
        prefix = f"{name}."
        stored = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        if isinstance(module, PreTrainedModel) and stored.keys() != module.state_dict().keys():
            converted, report = type(module).from_pretrained(
                None, config=module.config, state_dict=stored, output_loading_info=True
            )
            # A missing parameter is left out, so that `load_state_dict` reports it.
            keys = converted.state_dict().keys() - set(report["missing_keys"])
            state = {k: v for k, v in state.items() if not k.startswith(prefix)}
            state |= {prefix + key: converted.state_dict()[key] for key in keys}
            state |= {prefix + key: torch.empty(0) for key in report["unexpected_keys"]}
    return state
