"""The backward pass, and derivatives of functions."""

import math
import threading

import numpy as np
import pytest

import schuss
from schuss import grad, tensor
from schuss.core import autograd


def variable(*values):
    return tensor(values, schuss.float64, requires_grad=True)


def test_a_graph_of_any_depth_is_walked_and_freed():
    x = y = variable(1.0)
    for _ in range(100_000):
        y = -y
    y.backward(retain_graph=True)
    del y
    assert x.grad.item() == 1


def test_gradients_accumulate_and_own_their_memory():
    a, b = variable(1, 2), variable(3, 4)
    (a + b).sum().backward()
    a.grad.mul_(5)
    (a * a).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([7, 9], [1, 1])


def test_a_freed_graph_says_so():
    x = variable(2)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 8
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_a_lasting_view_of_a_parameter_serves_many_passes():
    x = variable(1, 2)
    tail = x[1:]
    for _ in range(2):
        (tail * 3).backward()
    assert x.grad.tolist() == [0, 6]


def test_create_graph_and_retain_grad():
    x = variable(2)
    middle = x * x
    middle.retain_grad()
    (middle * middle).backward(create_graph=True)
    assert middle.grad.item() == 8
    assert autograd.grad(x.grad, x)[0].item() == 48


def test_a_changed_tensor_fails_only_the_rule_that_needs_it():
    x = variable(1, 2)
    h = x * 2
    h += h.relu()
    h.sum().backward()
    assert x.grad.tolist() == [4, 4]
    y = x.exp()
    y[0] = 0
    with pytest.raises(RuntimeError, match=r"`exp`.*changed in place"):
        y.sum().backward()


@pytest.mark.parametrize(
    "write", [lambda x: x.add_(1), lambda x: x[0].zero_(), lambda x: x.__setitem__([0], 1)]
)
def test_a_leaf_is_written_only_without_gradients(write):
    x = variable(5, 2)
    with pytest.raises(RuntimeError, match="no_grad"):
        write(x)
    assert x[0].item() == 5
    with schuss.no_grad():
        write(x)
    assert x[0].item() != 5 and x.is_leaf


def test_backward_needs_a_scalar_with_a_history():
    with pytest.raises(RuntimeError, match=r"scalar.*\(2,\)"):
        (variable(1, 2) * 2).backward()
    with pytest.raises(RuntimeError, match="does not depend"):
        tensor(1.0).backward()


def test_autograd_grad_leaves_dot_grad_alone():
    x, unused = variable(3), variable(1)
    middle = x * x
    found = autograd.grad(middle * x, [middle, x, unused], allow_unused=True)
    assert [g and g.item() for g in found] == [3, 27, None]
    assert x.grad is None
    with pytest.raises(RuntimeError, match="allow_unused"):
        autograd.grad(x * x, unused)


def test_unwanted_gradients_are_not_computed():
    @schuss.custom_gradient(lambda g, y, a, b: (lambda: g * b, lambda: pytest.fail("b needs no gradient")))
    def product(a, b):
        return a * b

    x = variable(2)
    product(x, tensor(3.0)).backward()
    assert x.grad.item() == autograd.grad(product(x, variable(3)), x)[0].item() == 3


def test_a_custom_rule_can_return_its_input():
    reverse = schuss.custom_gradient(lambda g, y, x, scale: -scale * g)(lambda x, scale: x)
    assert grad(lambda x: reverse(x, scale=2) * 3)(1.0).item() == -6


def test_grad_mode_is_per_thread():
    seen = []
    with schuss.no_grad():
        thread = threading.Thread(target=lambda: seen.append((variable(1) * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((variable(1) * 2).requires_grad)
    assert seen == [True, False]


@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.no_grad(), schuss.compile])
def test_grad_nests_to_any_order(wrapper):
    fifth = wrapper(grad(grad(grad(grad(grad(schuss.sin))))))(np.array(0.3))
    assert fifth.item() == pytest.approx(math.cos(0.3), abs=1e-14)
    assert not fifth.requires_grad


def test_nested_derivatives_are_not_confused():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0).item() == 1
    assert grad(lambda x: grad(lambda y: x * x * y)(2.0))(3.0).item() == 6
    assert grad(grad(lambda x: 3 * x))(1.0).item() == 0


def test_a_derivative_is_differentiable_in_captured_parameters():
    w = variable(2)
    grad(lambda x: (w * x * x).sum())(3.0).backward()
    assert w.grad.item() == 6


def test_structured_arguments():
    def f(scale, tree, *, shift):
        return (scale * tree["w"] * tree["pair"][0]).sum() + shift, "note"

    tree = {"w": np.array([1.0, 2.0]), "pair": (tensor(3.0), 5)}
    (value, note), (of_scale, of_tree) = schuss.value_and_grad(f, (0, 1), has_aux=True)(2, tree, shift=1)
    assert (value.item(), note, of_scale.item()) == (19, "note", 9)
    assert of_tree["w"].tolist() == [6, 6]
    assert [g.item() for g in of_tree["pair"]] == [6, 0]


def test_jacobian_and_hvp_match_closed_forms():
    rng = np.random.default_rng(0)
    a, x, v = rng.normal(size=(3, 4)), rng.normal(size=4), rng.normal(size=4)
    expected = np.cos(a @ x)[:, None] * a
    np.testing.assert_allclose(schuss.jacobian(lambda x: (a @ x).sin())(x), expected)
    np.testing.assert_allclose(schuss.jacobian(lambda a, x: (a @ x).sin(), (a, x))[1], expected)

    def energy(x):
        return (a @ x).square().sum() / 2

    np.testing.assert_allclose(schuss.jacobian(grad(energy), x), a.T @ a)
    np.testing.assert_allclose(schuss.hvp(energy, x, v), a.T @ a @ v)


class ScaledExp(schuss.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale, y = scale, (x * x * scale).exp()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * y * 2 * x * ctx.scale, None


def test_a_function_class_has_higher_derivatives_and_compiles(interpreted):
    x = schuss.tensor([0.3, -0.7])
    assert schuss.check_grads(lambda x: ScaledExp.apply(x, 2), [x], order=3)
    slope = schuss.compile(schuss.grad(lambda x: ScaledExp.apply(x, 2).sum()))
    for point in (x, x / 2):
        assert schuss.allclose(slope(point), 4 * point * (2 * point * point).exp())
    assert slope.traces == 1


class Polar(schuss.autograd.Function):
    @staticmethod
    def forward(radius, angle):
        return radius * angle.cos(), "note", radius * angle.sin(), angle > 0

    @staticmethod
    def setup_context(ctx, args, output):
        ctx.save_for_backward(args[0], output[0], output[2])

    @staticmethod
    def backward(ctx, of_x, _, of_y, __):
        radius, x, y = ctx.saved_tensors
        return (of_x * x + of_y * y) / radius, of_y * x - of_x * y


@pytest.mark.parametrize("used", [slice(0, 3, 2), slice(2, 3)], ids=["both", "one"])
def test_a_function_class_may_have_several_results(used):
    point = [tensor([1.5, 0.4]), tensor([0.3, -0.7])]
    assert schuss.check_grads(lambda *args: Polar.apply(*args)[used], point, order=3)


def test_backward_takes_several_outputs_and_chosen_inputs():
    a, b, unused = (tensor(value, requires_grad=True) for value in (2.0, 3.0, 4.0))
    product = a * b
    autograd.backward([product * a, b * b], grad_tensors=[tensor(10.0), None], inputs=[b, product])
    assert (a.grad, b.grad.item(), product.grad.item()) == (None, 46, 20)
    assert [g.item() for g in autograd.grad(a * a, [a, unused], materialize_grads=True)] == [4, 0]


def test_gradcheck_moves_only_what_requires_a_gradient():
    wrong_in_b = schuss.custom_gradient(lambda g, y, a, b: (g * b, g))(schuss.mul)
    a, b = tensor([2.0], requires_grad=True), tensor([3.0])
    assert autograd.gradcheck(wrong_in_b, (a, b)) and autograd.gradgradcheck(wrong_in_b, (a, b))
    assert not autograd.gradcheck(wrong_in_b, (b, a), raise_exception=False)


def test_grad_modes_decorate_with_and_without_a_call():
    decorators = [schuss.no_grad, schuss.inference_mode, schuss.inference_mode(True), schuss.enable_grad]
    functions = [each(schuss.is_grad_enabled) for each in (*decorators, schuss.set_grad_enabled(False))]
    assert [f() for f in functions] == [False, False, False, True, False] and schuss.is_grad_enabled()


def test_set_grad_enabled_works_as_a_call_and_as_a_block():
    schuss.set_grad_enabled(False)
    with schuss.set_grad_enabled(True):
        inside = schuss.is_grad_enabled()
    after = schuss.is_grad_enabled()
    schuss.set_grad_enabled(True)
    assert inside and not after


@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
def test_gradients_are_added_and_cleared_in_place(wrapper):
    w, flat = schuss.ones(2, requires_grad=True), schuss.zeros(3)
    w.grad = flat[1:]
    step = wrapper(lambda: (w * w).sum().backward())
    step()
    step()
    assert flat.tolist() == [0, 4, 4]
    wrapper(schuss.autograd.zero_grad)([w], set_to_none=False)
    assert flat.tolist() == [0, 0, 0]
