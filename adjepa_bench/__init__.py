"""Train any latent world model and score it against the environment's true factors.

`__init__.pyi` lists the exports. They load on first use, so `--help` does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
