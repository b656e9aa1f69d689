"""Step size and momentum on a quadratic whose curvatures are 1 and 25."""

import numpy as np
from matplotlib import pyplot as plt
from showing import show

import schuss
from schuss import nn, optim
from schuss.nn import functional as F

CURVATURES, START = np.array([1.0, 25.0]), np.array([-4.0, 1.0])
x, y = np.diag(np.sqrt(CURVATURES)), np.zeros(2)  # so the squared error is ½ Σ λᵢ wᵢ²
model = nn.Linear(2, 1, bias=False).double()
L = schuss.curvature(model, x, y, loss=F.mse_loss)


def descend(optimizer):
    model.weight.data.copy_(START)
    path = [START]
    history = schuss.fit(
        model,
        x,
        y,
        loss=F.mse_loss,
        optimizer=optimizer(model.parameters()),
        epochs=50,
        batch_size=None,
        callbacks=lambda history: path.append(model.weight.tolist()[0]),
        progress=False,
    )
    return np.array(path), history.loss


METHODS = {
    "rate 0.5 / L": lambda weights: optim.SGD(weights, 0.5 / L),
    "rate 1.9 / L": lambda weights: optim.SGD(weights, 1.9 / L),
    "rate 2.05 / L": lambda weights: optim.SGD(weights, 2.05 / L),
    'lr="auto"': lambda weights: optim.SGD(weights, "auto"),
    "heavy ball, best settings": lambda weights: optim.HeavyBall(
        weights, 4 / (L**0.5 + 1) ** 2, ((L**0.5 - 1) / (L**0.5 + 1)) ** 2
    ),
}

figure, (plane, curves) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
a, b = np.meshgrid(np.linspace(-4.5, 1, 99), np.linspace(-2.2, 2.2, 99))
plane.contour(a, b, np.sqrt(CURVATURES[0] * a**2 + CURVATURES[1] * b**2), 10, colors="0.85")
for name, optimizer in METHODS.items():
    path, loss = descend(optimizer)
    plane.plot(*path.T, linewidth=0.9)
    curves.semilogy(loss, label=name)
    print(f"{name:26} final loss {loss[-1]:.2g}")
plane.set(title="Path of the weights", xlabel="$w_1$", ylabel="$w_2$", ylim=(-2.2, 2.2))
curves.set(title=f"Loss (measured L = {L:.4g})", xlabel="step")
curves.legend()
show(figure)
