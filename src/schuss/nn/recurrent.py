"""Recurrent layers and their cells. A layer is a `scan` of its cell's rule, and compiles as one step."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import init, options
from schuss.nn.dropout import dropout as drop
from schuss.nn.linear import linear
from schuss.nn.module import Module, Parameter
from schuss.nn.utils.rnn import Lengths, PackedSequence, pack_padded_sequence, within_lengths

State = tuple[Tensor, ...]  # the hidden values come first


class _Weights(NamedTuple):
    """Of one layer in one direction, under the names with which their keys begin."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


# The next state, from what the input and the hidden values each add to the gates.
Rule = Callable[[Tensor, Tensor, State], State]


def _tanh(incoming: Tensor, recurring: Tensor, state: State) -> State:
    return ((incoming + recurring).tanh(),)


def _relu(incoming: Tensor, recurring: Tensor, state: State) -> State:
    return ((incoming + recurring).relu(),)


def _output_gate_and_cell(incoming: Tensor, recurring: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (incoming + recurring).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid(), cell


def _read_out(output_gate: Tensor, cell: Tensor) -> State:
    return output_gate * cell.tanh(), cell


def _lstm(incoming: Tensor, recurring: Tensor, state: State) -> State:
    return _read_out(*_output_gate_and_cell(incoming, recurring, state))


def _gru(incoming: Tensor, recurring: Tensor, state: State) -> State:
    (reset, update, candidate), recalled = incoming.chunk(3, -1), recurring.chunk(3, -1)
    candidate = (candidate + (reset + recalled[0]).sigmoid() * recalled[2]).tanh()
    return (candidate.lerp(state[0], (update + recalled[1]).sigmoid()),)


_NONLINEARITIES = {"tanh": _tanh, "relu": _relu}


def _incoming(x: Tensor, weights: _Weights) -> Tensor:
    return linear(x, weights.weight_ih, weights.bias_ih)


def _advance(rule: Rule, incoming: Tensor, state: State, weights: _Weights) -> State:
    hidden, *others = rule(incoming, linear(state[0], weights.weight_hh, weights.bias_hh), state)
    return hidden if weights.weight_hr is None else linear(hidden, weights.weight_hr), *others


@accelerated
def _cell(rule: Rule, x: Tensor, state: State, weights: _Weights) -> State:
    return _advance(rule, _incoming(x, weights), state, weights)


@accelerated
def _sweep(
    rule: Rule, x: Tensor, start: State, weights: _Weights, lengths: Tensor | None, reverse: bool
) -> tuple[State, Tensor]:
    """The last state, and the hidden values of every step. Past its length, a row's state stands still."""

    def step(state: State, row: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        x, valid = row
        new = _advance(rule, _incoming(x, weights) if is_traced else x, state, weights)
        if valid is not None:
            new = tuple(core.where(valid, *pair) for pair in zip(new, state, strict=True))
        return new, new[0]

    valid = None if lengths is None else within_lengths(lengths, x.shape[0], 1).to(x.device)
    is_traced = bool(core.tracing.active())  # then the compiler decides whether one product serves all steps
    rows = x if is_traced else _incoming(x, weights), valid
    end, outputs = core.scan(step, start, rows, reverse=reverse)
    return end, outputs if valid is None else core.where(valid, outputs, 0)


class _Gated(Module):
    """What cells and layers share. `_gates` counts the blocks of rows in a weight."""

    _gates: ClassVar[int]
    _parts: ClassVar[int] = 1  # of the state
    proj_size = 0
    nonlinearity: str

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.input_size = options.count(self, "input_size", input_size)
        self.hidden_size = options.count(self, "hidden_size", hidden_size)
        self.bias = bias

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _rule(self) -> Rule:
        return _NONLINEARITIES[self.nonlinearity] if self._gates == 1 else {3: _gru, 4: _lstm}[self._gates]

    def _add_weights(self, suffix: str, width: int) -> None:
        rows, outputs = self._gates * self.hidden_size, self.proj_size or self.hidden_size
        biases = [(rows,) if self.bias else None] * 2
        shapes = (
            (rows, width),
            (rows, outputs),
            *biases,
            (outputs, self.hidden_size) if self.proj_size else None,
        )
        for name, shape in zip(_Weights._fields, shapes, strict=True):
            if shape is not None:
                setattr(self, name + suffix, Parameter(core.zeros(shape)))

    def _weights(self, suffix: str) -> _Weights:
        return _Weights._make(getattr(self, name + suffix, None) for name in _Weights._fields)

    def _start(self, x: Tensor, given: Tensor | State | None, leading: tuple[int, ...]) -> State:
        """In the type that the steps give it."""
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: self._parts]
        shapes = [(*leading, width) for width in widths]
        state = (
            (given,)
            if isinstance(given, Tensor)
            else tuple(map(x.new_zeros, shapes) if given is None else given)
        )
        if (found := [part.shape for part in state]) != shapes:
            raise ValueError(f"The state has shapes {found}, but this input needs {shapes}.")
        is_double = core.float64 in [each.dtype for each in (x, *state, next(self.parameters(), x))]
        return tuple(part.to(x.device, core.float64 if is_double else core.float32) for part in state)


class RNNCellBase(_Gated):
    """One step: from `(N, input_size)` and a state to the next state. The batch axis is optional."""

    bias_ih = bias_hh = None

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Tensor | State | None = None) -> Any:
        if input.ndim not in (1, 2) or input.shape[-1] != self.input_size:
            raise ValueError(f"The input has shape {input.shape}, but must be (N, {self.input_size}).")
        operands = input, self._start(input, hx, input.shape[:-1]), self._weights("")
        if self._parts == 1:
            return _cell(self._rule(), *operands)[0]
        # Outside a hot operation's program, so that a hook on the cell sees the gradient that comes this way.
        return _read_out(*_cell(_output_gate_and_cell, *operands))


class RNNCell(RNNCellBase):
    _gates = 1

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity = options.choice(self, "nonlinearity", nonlinearity, _NONLINEARITIES)


class LSTMCell(RNNCellBase):
    _gates, _parts = 4, 2


class GRUCell(RNNCellBase):
    _gates = 3


class RNNBase(_Gated):
    """From `(L, N, input_size)` to `(L, N, directions * hidden_size)`, and the state after the last step.

    Each part of a state is `(num_layers * directions, N, hidden_size)`. The batch axis is optional. With a
    packed input, or `lengths`, each sequence ends at its own length, and its outputs past that are zero.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.num_layers = options.count(self, "num_layers", num_layers)
        self.dropout = options.share(self, "dropout", dropout)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        if proj_size:
            fits = self._parts > 1 and 0 < proj_size < hidden_size
            options.require(fits, self, "proj_size", "0, or in an LSTM below hidden_size", proj_size)
            self.proj_size = proj_size
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            for suffix in suffixes:
                self._add_weights(suffix, len(suffixes) * (proj_size or hidden_size) if layer else input_size)
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _all_weights(self) -> list[list[str]]:
        """This and the next are PyTorch's, and programs that initialise weights read them."""
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [[name + end for name in _Weights._fields if hasattr(self, name + end)] for end in suffixes]

    @property
    def _flat_weights_names(self) -> list[str]:
        return [name for names in self._all_weights for name in names]

    def flatten_parameters(self) -> None:
        """Has nothing to do, since the compiler lays the weights out."""

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | State | None = None, lengths: Lengths | None = None
    ) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            options.require(lengths is None, self, "lengths", "None for a packed input", lengths)
            self._check(input.padded, time=0)
            output, end = self._layers(input.padded, hx, input.lengths)
            return input.holding(output), end
        time = int(self.batch_first and input.ndim == 3)
        self._check(input, time)
        if lengths is None:
            output, end = self._layers(input.movedim(time, 0), hx, None)
        else:
            packed = pack_padded_sequence(input, lengths, self.batch_first, enforce_sorted=False)
            output, end = self._layers(packed.padded, hx, packed.lengths)
        return output.movedim(0, time), end

    def _check(self, input: Tensor, time: int) -> None:
        if input.ndim not in (2, 3) or input.shape[-1] != self.input_size or not input.shape[time]:
            layout = "N, L" if self.batch_first else "L, N"
            raise ValueError(
                f"The input has shape {input.shape}, but must be ({layout}, {self.input_size}) "
                f"or (L, {self.input_size}), with L at least 1."
            )

    def _layers(self, x: Tensor, hx: Tensor | State | None, lengths: Tensor | None) -> tuple[Tensor, Any]:
        if lengths is not None and x.ndim != 3:
            raise ValueError(f"Sequences with lengths need three axes, but the shape is {x.shape}.")
        count = self.num_layers * (1 + self.bidirectional)
        starts = zip(*(part.unbind(0) for part in self._start(x, hx, (count, *x.shape[1:-1]))), strict=True)
        ends: list[State] = []
        for layer in range(self.num_layers):
            x = drop(x, self.dropout, self.training) if layer else x
            sweeps = [
                _sweep(self._rule(), x, next(starts), self._weights(suffix), lengths, bool(reverse))
                for reverse, suffix in enumerate(self._suffixes(layer))
            ]
            states, outputs = zip(*sweeps, strict=True)
            x = core.cat(outputs, -1) if self.bidirectional else outputs[0]
            ends += states
        end = tuple(map(core.stack, zip(*ends, strict=True)))
        return x, end if self._parts > 1 else end[0]

    def _suffixes(self, layer: int) -> list[str]:
        """How the keys end, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]


class RNN(RNNBase):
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
        self.nonlinearity = options.choice(self, "nonlinearity", nonlinearity, _NONLINEARITIES)


class LSTM(RNNBase):
    """Long short-term memory. Its state is the pair of the hidden values and the cells.

    With `proj_size`, a linear map takes the hidden values down to that width.
    """

    _gates, _parts = 4, 2


class GRU(RNNBase):
    """Gated recurrent units. The reset gate acts after the product with the hidden values."""

    _gates = 3
