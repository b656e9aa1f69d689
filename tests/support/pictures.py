"""Pictures to learn from, and weights that need no download."""

import numpy as np
from PIL import Image

import schuss
from schuss.tabular.pictures.network import MobileNet

COLOURS = {"red": (200, 40, 40), "blue": (40, 40, 200)}


def random_weights(folder):
    """Scaled so that a picture's signal reaches the last layer."""
    random, weights = np.random.default_rng(0), MobileNet().state_dict()
    for name, each in weights.items():
        if each.ndim == 4:
            weights[name] = random.standard_normal(each.shape, np.float32) / each[0].numel() ** 0.5
    schuss.save(weights, folder / "model.safetensors")
    return folder


def draw(path, colour, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(-40, 40, (10 + seed % 3, 12, 3))
    Image.fromarray(np.uint8(COLOURS[colour] + noise)).save(path)
    return path
