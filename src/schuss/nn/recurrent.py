"""Recurrent layers. Time is a Python loop, so a compiled step grows with the length of the sequence."""

from typing import Any, ClassVar

from schuss import core
from schuss.core import Tensor
from schuss.nn import init, options
from schuss.nn.dropout import dropout as drop
from schuss.nn.linear import linear
from schuss.nn.module import Module, Parameter

State = tuple[Tensor, ...]  # the hidden values come first


class _Recurrent(Module):
    """From `(L, N, input_size)` to `(L, N, directions * hidden_size)`, and the state after the last step.

    Each part of a state is `(num_layers * directions, N, hidden_size)`. The batch axis is optional.
    """

    _gates: ClassVar[int]
    _parts: ClassVar[int] = 1  # of the state

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__()
        self.input_size = options.count(self, "input_size", input_size)
        self.hidden_size = options.count(self, "hidden_size", hidden_size)
        self.num_layers = options.count(self, "num_layers", num_layers)
        self.dropout = options.share(self, "dropout", dropout)
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        rows = self._gates * self.hidden_size
        for layer in range(num_layers):
            names = self._names(layer)
            widths = {"ih": len(names) * hidden_size if layer else input_size, "hh": hidden_size}
            for name in names:
                for side, width in widths.items():
                    setattr(self, f"weight_{side}_{name}", Parameter(core.zeros(rows, width)))
                for side in widths if bias else ():
                    setattr(self, f"bias_{side}_{name}", Parameter(core.zeros(rows)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def forward(self, input: Tensor, hx: Tensor | State | None = None) -> tuple[Tensor, Any]:
        time = int(self.batch_first and input.ndim == 3)
        if input.ndim not in (2, 3) or input.shape[-1] != self.input_size or not input.shape[time]:
            layout = "N, L" if self.batch_first else "L, N"
            raise ValueError(
                f"The input has shape {input.shape}, but must be ({layout}, {self.input_size}) "
                f"or (L, {self.input_size}), with L at least 1."
            )
        x = input.movedim(time, 0)
        starts = zip(*(part.unbind(0) for part in self._start(x, hx)), strict=True)
        ends: list[State] = []
        for layer in range(self.num_layers):
            x = drop(x, self.dropout, self.training) if layer else x
            sweeps = [self._sweep(x, next(starts), name) for name in self._names(layer)]
            outputs, states = zip(*sweeps, strict=True)
            x = core.cat(outputs, -1) if self.bidirectional else outputs[0]
            ends += states
        end = tuple(map(core.stack, zip(*ends, strict=True)))
        return x.movedim(0, time), end if self._parts > 1 else end[0]

    def _names(self, layer: int) -> list[str]:
        """How the keys end, for each direction."""
        return [f"l{layer}", f"l{layer}_reverse"][: 1 + self.bidirectional]

    def _start(self, x: Tensor, given: Tensor | State | None) -> State:
        shape = (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1], self.hidden_size)
        if given is None:
            return (x.new_zeros(shape),) * self._parts
        state = (given,) if isinstance(given, Tensor) else tuple(given)
        if (shapes := [part.shape for part in state]) != [shape] * self._parts:
            raise ValueError(f"The state has shapes {shapes}, but this input needs {[shape] * self._parts}.")
        return state

    def _sweep(self, x: Tensor, state: State, name: str) -> tuple[Tensor, State]:
        def mapped(values: Tensor, side: str) -> Tensor:
            bias = getattr(self, f"bias_{side}_{name}") if self.bias else None
            return linear(values, getattr(self, f"weight_{side}_{name}"), bias)

        direction, outputs = -1 if name.endswith("reverse") else 1, []
        for incoming in mapped(x, "ih").unbind(0)[::direction]:  # one product serves all the steps
            state = self._step(incoming, mapped(state[0], "hh"), state)
            outputs.append(state[0])
        return core.stack(outputs[::direction]), state

    def _step(self, incoming: Tensor, recurring: Tensor, state: State) -> State:
        """The next state, from what the input and the hidden values each add to the gates."""
        raise NotImplementedError


class RNN(_Recurrent):
    """`h ← tanh(W x + U h + b)`, or the same with ReLU."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        self.nonlinearity = options.choice(self, "nonlinearity", nonlinearity, ("tanh", "relu"))

    def _step(self, incoming: Tensor, recurring: Tensor, state: State) -> State:
        total = incoming + recurring
        return (total.tanh() if self.nonlinearity == "tanh" else total.relu(),)


class LSTM(_Recurrent):
    """Long short-term memory. Its state is the pair of the hidden values and the cells."""

    _gates, _parts = 4, 2

    def _step(self, incoming: Tensor, recurring: Tensor, state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = (incoming + recurring).chunk(4, -1)
        cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell


class GRU(_Recurrent):
    """Gated recurrent units. The reset gate acts after the product with the hidden values."""

    _gates = 3

    def _step(self, incoming: Tensor, recurring: Tensor, state: State) -> State:
        (reset, update, candidate), recalled = incoming.chunk(3, -1), recurring.chunk(3, -1)
        candidate = (candidate + (reset + recalled[0]).sigmoid() * recalled[2]).tanh()
        return (candidate.lerp(state[0], (update + recalled[1]).sigmoid()),)
