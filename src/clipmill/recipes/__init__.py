"""The built-in training methods. To add or remove one, add or remove its folder and its line here.

Importing this, or a package's `__init__` or `options`, must not import torch.
"""

DEFAULT_RECIPE = "contrastive"
PACKAGES = [
    "caption",
    "contrastive",
    "regions",
    "supcon",
]
