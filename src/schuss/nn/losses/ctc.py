"""Connectionist temporal classification: the loss of a label sequence, summed over its alignments."""

from collections.abc import Sequence

from schuss import core
from schuss.core import Tensor
from schuss.core.dispatch import insist
from schuss.core.jit.warmup import accelerated
from schuss.nn import options
from schuss.nn.losses.base import GeneralLoss, reduced
from schuss.nn.shapes import pad_last

Lengths = Tensor | Sequence[int] | int

_IMPOSSIBLE = -1e30  # a logarithm of 0 whose gradients are not NaN


def _lengths(given: Lengths, name: str, rows: int, most: int) -> Tensor:
    lengths = core.as_tensor(given).flatten()
    if lengths.shape != (rows,):
        raise ValueError(f"{name} has shape {lengths.shape}, for a batch of {rows}.")
    insist((lengths >= 0) & (lengths <= most), f"ctc_loss: one of {name} is negative or beyond its tensor.")
    return lengths.long()


def _in_rows(targets: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Sequences that lie end to end, as rows that end in arbitrary labels."""
    places = (lengths.cumsum(0) - lengths).unsqueeze(1) + core.arange(longest)
    insist(
        lengths.sum() == targets.shape[0], "ctc_loss: target_lengths do not add up to the number of targets."
    )
    return targets[places.clamp(max=targets.shape[0] - 1)]


@accelerated
def _log_likelihood(
    log_probs: Tensor, labels: Tensor, is_live: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The forward algorithm. Its states are the labels, with a blank before, between and after them."""
    steps, rows, _ = log_probs.shape
    states = pad_last(
        core.stack([core.full_like(labels, blank), labels], -1).flatten(1), [(0, 1)], value=blank
    )
    may_skip = states != pad_last(states, [(2, 0)], value=blank)[:, :-2]  # a blank between unequal labels
    emissions = log_probs.gather(-1, states.expand(steps, rows, -1)).clamp(min=_IMPOSSIBLE)

    def advance(before: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emission, is_live = frame
        padded = pad_last(before, [(2, 0)], value=_IMPOSSIBLE)
        paths = core.stack([before, padded[:, 1:-1], core.where(may_skip, padded[:, :-2], _IMPOSSIBLE)])
        return core.where(is_live.unsqueeze(1), paths.logsumexp(0) + emission, before), None

    place = core.arange(states.shape[1])
    start = log_probs.new_zeros(states.shape).masked_fill(place > 0, _IMPOSSIBLE)
    end, _ = core.scan(advance, start, (emissions, is_live))
    is_final = (place + 1) // 2 == lengths.unsqueeze(1)  # the last label, or the blank after it
    return core.where(is_final, end, _IMPOSSIBLE).logsumexp(1)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """For `(T, N, C)` or `(T, C)`, and targets in padded rows or end to end. The mean is per label."""
    if log_probs.ndim == 2:
        given = log_probs.unsqueeze(1), targets.reshape(1, -1), input_lengths, target_lengths
        return ctc_loss(*given, blank, reduction, zero_infinity).reshape(())
    if (
        log_probs.ndim != 3
        or targets.ndim not in (1, 2)
        or targets.shape[:-1] not in ((), log_probs.shape[1:2])
    ):
        raise ValueError(
            f"log_probs has shape {log_probs.shape} and targets {targets.shape}, "
            "but must be (T, N, C) and (N, S)."
        )
    steps, rows, classes = log_probs.shape
    options.require(0 <= blank < classes, "ctc_loss", "blank", f"one of {classes} classes", blank)
    is_live = core.arange(steps).unsqueeze(1) < _lengths(input_lengths, "input_lengths", rows, steps)
    lengths = _lengths(target_lengths, "target_lengths", rows, targets.shape[-1])
    if targets.ndim == 1:
        targets = _in_rows(
            targets,
            lengths,
            max(target_lengths) if isinstance(target_lengths, Sequence) else int(lengths.max()),
        )
    labels = core.where(core.arange(targets.shape[1]) < lengths.unsqueeze(1), targets.long(), blank)
    labels = core.checked(labels, 0, classes, f"Label {{}} is not one of {classes} classes.")
    losses = -_log_likelihood(log_probs, labels, is_live, lengths, blank)
    # PyTorch's gradient has that of the total probability added, which a `log_softmax` before cancels.
    mass = core.where(is_live, log_probs.exp().sum(-1), 0).sum(0)
    losses = core.where(
        losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else core.inf, losses + (mass - mass.detach())
    )
    return reduced(losses / lengths.clamp(min=1) if reduction == "mean" else losses, reduction)


class CTCLoss(GeneralLoss):
    function = ctc_loss

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(reduction=reduction)
        self._keep(blank=blank, zero_infinity=zero_infinity)
