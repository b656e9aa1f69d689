"""Making tensors, and what shares memory with what."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

import schuss
from schuss import tensor
from schuss.compiler import Program
from schuss.core.tracing import Trace


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.0, "float32"),
        ([[1, 2.0]], "float32"),
        ([], "float32"),
        ([1, 2], "int64"),
        (True, "bool"),
        (np.ones(2), "float64"),
        (np.float64(1), "float64"),
        ([np.ones(2)], "float64"),
        ([np.float64(0.1), 0.1], "float64"),
        ([np.float32(0.1), 1], "float32"),
        (np.ones(2, "float16"), "float32"),
        (np.ones(2, "int8"), "int32"),
        (np.arange(3, dtype=">f4"), "float32"),
        (np.frombuffer(bytes(17), "float64", offset=1), "float64"),
        (np.arange(6)[::-2], "int64"),
    ],
)
def test_tensor_copies_any_numbers(data, dtype):
    np.testing.assert_array_equal(tensor(data).numpy(), np.array(data, dtype), strict=True)
    assert not np.shares_memory(tensor(data).numpy(), data)


@pytest.mark.parametrize("data", ["text", [None], np.ones(2, complex)])
def test_other_data_is_refused(data):
    with pytest.raises(TypeError, match="real numbers"):
        tensor(data)


def test_from_numpy_shares_or_refuses():
    array = np.zeros((2, 4))
    schuss.from_numpy(array[:, ::2]).add_(1)
    assert array[0].tolist() == [1, 0, 1, 0]
    for awkward in (array.astype(">f8"), np.frombuffer(bytes(17), "float64", offset=1)):
        with pytest.raises(TypeError, match="Use `tensor`"):
            schuss.from_numpy(awkward)
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        schuss.from_numpy(array)[0] = 1


def test_a_contiguous_copy_of_a_transposed_array_is_a_copy():
    array = np.zeros((2, 3))
    schuss.from_numpy(array.T).contiguous().add_(1)
    schuss.from_numpy(array.T).flatten().add_(1)
    assert not array.any()
    schuss.from_numpy(array).contiguous().flatten().add_(1)
    assert array.all()


def test_views_do_not_depend_on_the_layout():
    x = schuss.zeros(2, 3)
    x.storage.move((16, 1), 32)
    flat = x.view(-1)
    flat[4] = 1
    x[0] += 2
    assert x.tolist() == [[2, 2, 2], [0, 1, 0]]
    assert flat.tolist() == [2, 2, 2, 0, 1, 0]


def test_a_storage_can_move_unless_its_array_is_held():
    w = schuss.randn(3, 4, requires_grad=True)
    loss = (w.T @ w).sum()
    loss.backward()
    with Trace() as trace:
        trace.finish([w.T * 2])
    assert w.storage.movable
    array = w.numpy()
    assert not w.storage.movable
    assert not schuss.from_numpy(array).storage.movable


def test_a_trace_changes_nothing():
    w = schuss.ones(2, requires_grad=True)
    with Trace() as trace:
        (w * w).sum().backward()
        w.data = w.data - w.grad
        graph = trace.finish()
    assert (w.tolist(), w.grad, list(graph.updates)) == ([1, 1], None, [graph.states[w.storage]])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent_leaves(duplicate):
    x = tensor([1.0, 2.0], requires_grad=True)
    first, second = duplicate([x, x])
    x.data.zero_()
    assert first is second and first.requires_grad and first.tolist() == [1, 2]


def test_a_deep_copy_keeps_gradients_and_sharing_as_in_pytorch():
    def copied(lib):
        x, leaves = lib.zeros(2, 2), [lib.ones(2, requires_grad=True), lib.nn.Parameter(lib.ones(2))]
        (leaves[0] * leaves[1]).sum().backward()
        whole, column, alias, leaf, parameter = copy.deepcopy([x, x[:, 1], x.detach(), *leaves])
        column += 1
        return x.tolist(), whole.tolist(), alias.tolist(), leaf.grad.tolist(), parameter.grad

    assert copied(schuss) == copied(torch)


@pytest.mark.parametrize("dtype", ["uint8", "bool", "int32", "int64", "float32", "float64"])
def test_the_class_makes_float32_of_an_array_and_names_types_as_pytorch_does(dtype):
    def made(lib):
        array = np.ones(2, dtype)
        x = lib.Tensor(array).mul_(200).mul_(2)
        return x.type(), x.tolist(), array.tolist(), lib.from_numpy(array).type()

    assert made(schuss) == made(torch)


def test_a_shape_passes_through_a_compiled_function(interpreted):
    like = schuss.compile(lambda x, size: (schuss.Tensor(size), x.shape))
    for size in (schuss.zeros(2, 3).shape, (2, 3)) * 2:
        made, returned = like(schuss.zeros(4), size)
        assert made.equal(schuss.Tensor(size)) and schuss.Tensor(returned).shape == (4,)
    assert like.traces == 2


def test_a_lease_keeps_the_old_memory_without_preventing_a_move():
    storage = schuss.ones(3).storage
    lease, old = storage.lease(), weakref.ref(storage.array)
    assert storage.movable
    storage.move((1,), 8)
    assert old().tolist() == storage.array.tolist() == [1, 1, 1]
    del lease
    assert old() is None


def test_convert_changes_a_leaf_and_its_gradient():
    x = tensor([1.0], requires_grad=True)
    x.sum().backward()
    x.convert_(schuss.float64)
    assert (x.dtype, x.grad.dtype, x.requires_grad) == (schuss.float64, schuss.float64, True)


def test_python_and_numpy_protocols():
    x = tensor([1.0, 2.5])
    assert isinstance(np.ones(2) * x, schuss.Tensor)
    assert np.asarray(x).tolist() == [float(item) for item in x] == [1, 2.5]
    assert f"{x[1]:.2f} {x[1]}" == "2.50 2.5"
    assert repr(x.double().requires_grad_()) == "tensor([1. , 2.5], dtype=float64, requires_grad=True)"
    assert x not in (None, "text")
    with pytest.raises(ValueError, match="one element"):
        bool(x)


def test_a_copied_view_follows_a_program_that_does_not_count_its_writes():
    array = np.zeros((2, 3), np.float32)
    x = schuss.from_numpy(array)
    with schuss.tracing.Trace() as trace:
        x.add_(1)
        program = Program(trace.finish())
    flat = x.T.view(-1)
    program()
    assert flat.tolist() == [1] * 6
