"""How the first weights decide whether a signal survives 20 ReLU layers."""

from functools import partial

import numpy as np
from matplotlib import pyplot as plt
from showing import show

import schuss
from schuss import nn
from schuss.nn import functional as F

WIDTH, DEPTH = 256, 20
RULES = {
    "σ = 0.01": partial(nn.init.normal_, std=0.01),
    "Glorot": nn.init.xavier_normal_,
    "He": nn.init.kaiming_normal_,
    "σ = 0.2": partial(nn.init.normal_, std=0.2),
}

rng = np.random.default_rng(0)
x, y = rng.standard_normal((256, WIDTH)), rng.integers(WIDTH, size=256)
figure, (signal, gradient) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for name, rule in RULES.items():
    schuss.manual_seed(0)
    model = nn.Sequential(
        *(part for _ in range(DEPTH) for part in (nn.ReLU(), nn.Linear(WIDTH, WIDTH, False)))
    )
    for weight in model.parameters():
        rule(weight)
    linear = [
        layer for layer in schuss.layer_report(model, x, y, loss=F.cross_entropy) if layer.kind == "Linear"
    ]
    signal.semilogy(range(1, DEPTH + 1), [layer.variance for layer in linear], label=name)
    gradient.semilogy(range(1, DEPTH + 1), [layer.gradient_norm for layer in linear])
    print(f"{name:9} variance after {DEPTH} layers {linear[-1].variance:.2g}")
signal.set(title="Variance of the output", xlabel="layer", xticks=range(0, DEPTH + 1, 5))
gradient.set(title="Norm of the gradient", xlabel="layer", xticks=range(0, DEPTH + 1, 5))
signal.legend()
show(figure)
