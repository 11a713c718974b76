"""Switch between training and evaluation mode without unfreezing a submodule."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from torch import nn


class FreezableModule(nn.Module):
    """A module whose `train()` leaves frozen submodules in evaluation mode.

    A submodule is frozen if it was in evaluation mode while this module was in training mode, and
    it has parameters or buffers but no parameter that requires a gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self._frozen_names: tuple[str, ...] = ()

    def train(self, mode: bool = True) -> Self:
        """Set the mode, as `nn.Module.train` does, except on frozen submodules."""
        modules = dict(self.named_modules())
        if self.training:
            self._frozen_names = tuple(
                name for name, module in modules.items() if not module.training
            )
        super().train(mode)
        for name in self._frozen_names if mode else ():
            if name in modules and _has_only_constant_state(modules[name]):
                modules[name].eval()
        return self


def _has_only_constant_state(module: nn.Module) -> bool:
    tensors = [*module.parameters(), *module.buffers()]
    return bool(tensors) and not any(tensor.requires_grad for tensor in tensors)


@contextmanager
def preserve_modes(model: nn.Module) -> Iterator[None]:
    """On exit, restore the `training` flag of each submodule of `model`."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        model.train(modes[model])  # An override of `train` may change more than the flags.
        for module, training in modes.items():
            module.training = training
