"""Cells, projections and sequences of unequal lengths, against PyTorch."""

import math
import pickle

import pytest
import torch

import schuss
from schuss import nn
from schuss.nn.utils import rnn


def twins(name, *args, **options):
    theirs, ours = (getattr(lib.nn, name)(*args, **options, dtype=lib.float64) for lib in (torch, schuss))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    return ours, theirs


def scattered(lib, *shape):
    return (lib.arange(math.prod(shape), dtype=lib.float64) ** 2).sin().view(shape)


def with_gradients(lib, layer, results):
    loss = sum((y * scattered(lib, *y.shape)).sum() for y in results)
    return [*results, *lib.autograd.grad(loss, list(layer.parameters()))]


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


@pytest.mark.parametrize(
    ("name", "options"),
    [("RNNCell", {"nonlinearity": "relu"}), ("LSTMCell", {}), ("GRUCell", {"bias": False})],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_cells(name, options, batch, assert_close):
    def two_steps(lib, cell):
        x = scattered(lib, *batch, 3)
        return with_gradients(lib, cell, parts(cell(x.cos(), cell(x))))

    assert_close(*map(two_steps, (schuss, torch), twins(name, 3, 4, **options)))


@pytest.mark.parametrize(("name", "options"), [("LSTM", {"proj_size": 2}), ("GRU", {"num_layers": 2})])
def test_packed_sequences_compile_with_their_lengths_as_data(name, options, assert_close):
    def run(lib, layer, x, lengths):
        tools = lib.nn.utils.rnn
        output, end = layer(tools.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        padded, _ = tools.pad_packed_sequence(output, padding_value=7, total_length=6)
        return with_gradients(lib, layer, [padded, *parts(end)])

    ours, theirs = twins(name, 3, 4, bidirectional=True, **options)
    assert (
        ours._flat_weights_names == theirs._flat_weights_names
        and ours.all_weights[1][0] is ours.weight_ih_l0_reverse
    )
    compiled = schuss.compile(lambda *args: run(schuss, ours, *args))
    for lengths in ([2, 5, 1, 2], [3, 1, 4, 4]):
        x = scattered(schuss, 4, 5, 3)
        x[~rnn.within_lengths(schuss.tensor(lengths), 5).T] = schuss.nan
        expected = run(torch, theirs, torch.tensor(x.numpy()), lengths)
        assert_close(run(schuss, ours, x, lengths), expected)
        assert_close(compiled(x, schuss.tensor(lengths)), expected)
    assert compiled.traces == 1


def test_a_length_for_each_row_gives_what_each_row_gives_alone(assert_close):
    layer, x = nn.LSTM(3, 4, batch_first=True, bidirectional=True), scattered(schuss, 3, 4, 3)
    start = scattered(schuss, 2, 3, 4)
    output, (hidden, _) = layer(x, (start, start), lengths=[2, 4, 0])
    alone, (last, _) = layer(x[0, :2], (start[:, 0],) * 2)
    assert_close([output[0, :2], hidden[:, 0], hidden[:, 2]], [alone, last, start[:, 2]])
    assert not output[0, 2:].any() and not output[2].any()


@pytest.mark.parametrize("lengths", [[4, 2, 2, 1], [2, 4, 1, 3]])
def test_the_fields_and_helpers_are_pytorchs(lengths, assert_close):
    def results(lib):
        tools, rows = lib.nn.utils.rnn, [scattered(lib, n, 2) + i for i, n in enumerate(lengths)]
        packed = tools.pack_sequence(rows, enforce_sorted=lengths[0] == 4)
        data, *others = pickle.loads(pickle.dumps(packed))
        doubled = tools.PackedSequence(2 * data, *others)
        padded = tools.pad_sequence(rows, batch_first=True, padding_value=-1)
        return [
            *(x for x in packed if x is not None),
            *tools.pad_packed_sequence(doubled, batch_first=True),
            *tools.unpack_sequence(packed._replace(data=packed[0] + 1)),
            tools.pad_sequence(rows, padding_side="left"),
            *tools.unpad_sequence(padded, lib.tensor(lengths), batch_first=True),
        ]

    assert_close(results(schuss), results(torch))


def test_a_compiled_function_takes_and_gives_packed_sequences(assert_close):
    layer = nn.RNN(2, 3)
    compiled = schuss.compile(layer.eval())
    for lengths in ([3, 1], [3, 2]):
        packed = rnn.pack_padded_sequence(schuss.randn(3, 2, 2), lengths)
        with schuss.no_grad():
            assert_close([compiled(packed)[0].data], [layer(packed)[0].data], 1e-6)
    assert compiled.traces == 1


def test_mistakes_are_named():
    x = schuss.ones(3, 2, 1)
    with pytest.raises(IndexError, match="enforce_sorted=False"):
        rnn.pack_padded_sequence(x, [1, 2])
    with pytest.raises(IndexError, match="longer than the padded input"):
        rnn.pack_padded_sequence(x, [4, 2])
    with pytest.raises(ValueError, match="not one for each sequence"):
        rnn.pack_padded_sequence(x, [3, 2, 1])
    with pytest.raises(schuss.TraceError, match="pad_packed_sequence"):
        schuss.compile(lambda n: rnn.pack_padded_sequence(x, n).data)(schuss.tensor([2, 1]))
    with pytest.raises(IndexError, match="total_length"):
        schuss.compile(lambda n: rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, n)))(
            schuss.tensor([2, 1])
        )
