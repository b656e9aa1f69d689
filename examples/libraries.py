"""The same training in schuss and in PyTorch, for the examples to time side by side.

A model is written once, as a function of the library, since both have the same names.
"""

import argparse
import importlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

import schuss
from schuss.transforms import RandomHorizontalFlip

Build = Callable[[ModuleType], Any]
Weights = Mapping[str, schuss.Tensor]


@dataclass(frozen=True)
class Recipe:
    """Cross-entropy over the last axis, AdamW, and one cycle of the rate."""

    epochs: int
    batch_size: int
    rate: float
    weight_decay: float = 0.01
    label_smoothing: float = 0.0
    flips: bool = False
    shuffle: bool = True

    def loss(self, lib: ModuleType) -> Callable[[Any, Any], Any]:
        return lambda logits, labels: lib.nn.functional.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), label_smoothing=self.label_smoothing
        )

    def optimizer_and_schedule(
        self, lib: ModuleType, model: Any, rows: int, **options: Any
    ) -> tuple[Any, Any]:
        optimizer = lib.optim.AdamW(model.parameters(), self.rate, weight_decay=self.weight_decay, **options)
        steps = self.epochs * math.ceil(rows / self.batch_size)
        return optimizer, lib.optim.lr_scheduler.OneCycleLR(optimizer, self.rate, total_steps=steps)


class InSchuss:
    name = "schuss"

    def __init__(self, build: Build, weights: Weights) -> None:
        self.model = build(schuss)
        self.model.load_state_dict(weights)

    def train(self, x: np.ndarray, y: np.ndarray, recipe: Recipe) -> None:
        optimizer, schedule = recipe.optimizer_and_schedule(schuss, self.model, len(x))
        schuss.fit(
            self.model,
            x,
            y,
            loss=recipe.loss(schuss),
            optimizer=optimizer,
            schedule=schedule,
            epochs=recipe.epochs,
            batch_size=recipe.batch_size,
            transform=RandomHorizontalFlip() if recipe.flips else None,
            shuffle=recipe.shuffle,
        )

    def predict(self, x: np.ndarray) -> np.ndarray:
        return schuss.predict(self.model, x)


class InTorch:
    """Tuned as an expert would: no DataLoader, a fused optimiser, channels last, denormals flushed."""

    name = "PyTorch"

    def __init__(self, build: Build, weights: Weights) -> None:
        self.torch = torch = importlib.import_module("torch")
        torch.manual_seed(0)
        torch.set_flush_denormal(True)
        self.model = build(torch).to(memory_format=torch.channels_last)
        self.model.load_state_dict({key: torch.tensor(value.numpy()) for key, value in weights.items()})
        torch.optim.AdamW(
            self.model.parameters()
        )  # its first use imports for a second, which is not training

    def train(self, x: np.ndarray, y: np.ndarray, recipe: Recipe) -> None:
        torch, loss = self.torch, recipe.loss(self.torch)
        optimizer, schedule = recipe.optimizer_and_schedule(torch, self.model, len(x), fused=True)
        inputs, labels = self._tensor(x), torch.from_numpy(y)
        self.model.train()
        for _ in range(recipe.epochs):
            order = torch.randperm(len(x)) if recipe.shuffle else torch.arange(len(x))
            for rows in order.split(recipe.batch_size):
                batch = inputs[rows]
                if recipe.flips:
                    batch = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, batch.flip(-1), batch)
                optimizer.zero_grad()
                loss(self.model(batch), labels[rows]).backward()
                optimizer.step()
                schedule.step()

    def predict(self, x: np.ndarray) -> np.ndarray:
        self.model.eval()
        with self.torch.inference_mode():
            return np.concatenate([self.model(batch).numpy() for batch in self._tensor(x).split(256)])

    def _tensor(self, x: np.ndarray) -> Any:
        tensor = self.torch.from_numpy(x)
        return tensor.contiguous(memory_format=self.torch.channels_last) if x.ndim == 4 else tensor


Learner = InSchuss | InTorch


def parser(description: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    result.add_argument("--torch", action="store_true", help="also time the same training in PyTorch")
    return result


def initial_weights(build: Build) -> Weights:
    schuss.manual_seed(0)
    return build(schuss).state_dict()


def learners(build: Build, weights: Weights, with_torch: bool) -> Iterator[Learner]:
    yield InSchuss(build, weights)
    if with_torch:
        yield InTorch(build, weights)


def compare(
    build: Build,
    x: np.ndarray,
    y: np.ndarray,
    recipe: Recipe,
    score: Callable[[Learner], str],
    with_torch: bool,
    weights: Weights | None = None,
) -> Learner:
    """Trains from the same weights in each library, prints times and scores, and returns schuss's model."""
    trained, seconds = [], []
    for learner in learners(build, weights or initial_weights(build), with_torch):
        start = time.perf_counter()
        learner.train(x, y, recipe)
        seconds.append(time.perf_counter() - start)
        print(f"{learner.name:8} {seconds[-1]:6.1f} s   {score(learner)}", flush=True)
        trained.append(learner)
    if with_torch:
        print(f"PyTorch took {seconds[1] / seconds[0]:.2f} times as long. schuss's time includes compiling.")
    return trained[0]
