"""Every way we know in which a traced function could differ from the eager one.

A scenario takes `wrap`, which either compiles or does nothing, and yields what it observes.
"""

import collections
import copy
import dataclasses
import functools
import gc
import itertools
import random
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest

import schuss
from schuss import TraceError, nn, ones, optim, tensor, zeros
from schuss.core.jit import pytree
from schuss.nn import functional as F

SCENARIOS = []
scenario = SCENARIOS.append
X = tensor([1.0, 2.0, 3.0])
scale = 1


def observe(play, wrap):
    """Each observation as it was at the time, and again at the end."""

    def values(seen):
        return [np.array(leaf) for leaf in pytree.flatten(seen)[0]]

    schuss.manual_seed(0)
    pairs = [(values(seen), seen) for seen in play(wrap)]
    return [array for early, seen in pairs for array in early + values(seen)]


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(0.5), nn.Linear(4, 2))


def training_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@scenario
def plain_arguments(wrap):
    f = wrap(lambda x, m: x * m)
    yield from (f(X, m) for m in (1, 2, 3, 0.0, np.float32(4)))
    yield from (1 / f(X, m) for m in (0.0, -0.0))
    yield from (f(X > 1, m) for m in (1, 1.0, True))


@scenario
def shapes_types_and_strides(wrap):
    f = wrap(lambda x: x.sum(0) * len(x))
    table = np.arange(6.0).reshape(2, 3)
    yield from map(
        f, (X, X[:2], X.long(), X[::2], X[:0], table, table.T, table.astype(">f4"), X.expand(2, 3))
    )


@scenario
def aliases_keep_their_values_when_data_is_assigned(wrap):
    p = nn.Parameter(X.clone())

    @wrap
    def double():
        p.data.add_(1)
        p.data = p.data * 2

    for alias in (p.detach, p.numpy, lambda: p[1:], lambda: nn.Parameter(p)):
        old = alias()
        for _ in range(3):
            double()
        yield old, p.clone()


@scenario
def attributes_of_a_tensor(wrap):
    p = nn.Parameter(X.clone())
    p.scale = 1
    f = wrap(lambda: p * p.scale)
    yield f()
    p.scale = 2
    yield f()


@scenario
def a_module_imported_in_the_function(wrap):
    @wrap
    def f():
        import local_settings

        return X * local_settings.scale

    with mock.patch.dict("sys.modules", local_settings=(settings := types.ModuleType("local_settings"))):
        for settings.scale in (1, 2):
            yield f()


@scenario
def a_class_without_a_module(wrap):
    scope = {}
    exec("class Settings:\n    scale = 1", scope)
    settings = scope["Settings"]()
    f = wrap(lambda: X * settings.scale)
    for owner, value in ((type(settings), 1), (type(settings), 2), (settings, 3)):
        owner.scale = value
        yield f()


@scenario
def zeroing_after_a_step(wrap):
    model = network()
    wrap(training_step(model, optim.SGD(model.parameters())))(X)
    model.zero_grad(set_to_none=False)
    yield model[0].weight.grad


@scenario
def attributes_that_appear(wrap):
    @wrap
    def count(owner):
        owner.calls = getattr(owner, "calls", 0) + 1
        return X * owner.calls

    for owner in (types.SimpleNamespace(), nn.Parameter(X)):
        yield from (count(owner) for _ in range(3))
    settings = types.SimpleNamespace()
    f = wrap(lambda: X * getattr(settings, "scale", 1))
    yield f()
    settings.scale = 2
    yield f()


@scenario
def order_of_keys_and_raw_bytes(wrap):
    table, raw = {"a": 1, "b": 2}, bytearray([1])
    f = wrap(lambda: X * next(iter(table.values())) + raw[0])
    yield f()
    table["a"] = table.pop("a")
    yield f()
    raw[0] = 2
    yield f()


@scenario
def a_loop_over_an_iterator(wrap):
    numbers = itertools.count()
    f = wrap(lambda: X * sum(itertools.islice(numbers, 2)))
    yield from (f() for _ in range(3))


@scenario
def two_steps_whose_gradients_reach_each_other(wrap):
    maker, critic = nn.Linear(3, 3), nn.Linear(3, 1)
    both = nn.Sequential(maker, critic)
    steps = [wrap(training_step(both, optim.SGD(part.parameters(), 0.01))) for part in (critic, maker)]
    for _ in range(3):
        yield from (step(X) for step in steps)
    critic.zero_grad()
    yield steps[1](X), critic.weight.grad


@scenario
def leaves_are_returned_as_leaves(wrap):
    p = nn.Parameter(X.clone())
    f = wrap(lambda x: (p, (x * 2).requires_grad_()))
    for _ in range(3):
        old, new = f(X)
        (old * new).sum().backward()
        yield p.grad, new.grad


@scenario
def nested_containers(wrap):
    Pair = collections.namedtuple("Pair", "a b")
    f = wrap(lambda pair, *, more: {"sum": [pair.a + more["x"][0], pair.b], "same": pair.a})
    for b in (1, 2):
        result = f(Pair(X, b), more={"x": [X * b]})
        yield result["sum"], result["same"]


@scenario
def closure_and_global(wrap):
    global scale
    shift, scale = 0, 1

    def helper(x):
        return x * scale

    f = wrap(lambda x: helper(x) + shift)
    yield f(X)
    shift = X
    yield f(X)
    scale = 2
    yield f(X)


@scenario
def containers_and_objects(wrap):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        value: float

    class Settings:
        rate = 1.0

        @property
        def doubled(self):
            return 2 * self.rate

    module, settings, slotted = types.ModuleType("configuration"), Settings(), Slotted(1.0)
    module.gain, terms, table, flags = 1, [1], {"a": {"b": 1}}, set()

    def f(x, default=terms):
        return (
            x * module.gain * settings.doubled + sum(default) + table["a"]["b"] + len(flags) + slotted.value
        )

    f = wrap(functools.partial(schuss.no_grad()(f), X))
    for change in (
        lambda: None,
        lambda: terms.append(2),
        lambda: terms.__setitem__(0, 5),
        lambda: table["a"].update(b=7),
        lambda: flags.add(1),
        lambda: setattr(module, "gain", 3),
        lambda: setattr(Settings, "rate", 4.0),
        lambda: setattr(settings, "rate", 5.0),
        lambda: setattr(slotted, "value", 6.0),
    ):
        change()
        yield f()


@scenario
def captured_tensors_and_arrays(wrap):
    w, array = ones(3), np.ones(3, "float32")
    f = wrap(lambda x: x * w + x * array + tensor(array) + array * 2 + float(array.sum()))
    g = wrap(lambda x: x * schuss.from_numpy(array))
    for change in (lambda: None, lambda: w.mul_(2), lambda: array.fill(3), lambda: setattr(w, "data", X * 5)):
        change()
        yield f(X), g(X)


@scenario
def a_model_that_changes(wrap):
    model, other = network(), network()
    f = wrap(model)
    for change in (
        lambda: None,
        lambda: None,
        f.eval,
        lambda: model.load_state_dict(other.state_dict()),
        lambda: model.__setitem__(1, nn.Tanh()),
        model.train,
        lambda: setattr(model[2], "p", 0.1),
        lambda: model[0].register_forward_hook(lambda module, args, output: output * 2),
        lambda: model.append(nn.Sigmoid()),
    ):
        change()
        yield f(X.expand(5, 3))


@scenario
def a_step_that_changes(wrap):
    model = network()
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    step = wrap(training_step(model, optimizer))
    for change in (
        lambda: None,
        lambda: None,
        lambda: optimizer.param_groups[0].update(lr=0.01),
        lambda: model[0].requires_grad_(False),
        lambda: model[0].weight.requires_grad_(),
        optimizer.state.clear,
        model.double,
    ):
        change()
        yield step(X.expand(5, 3).to(model[0].weight)), list(model.parameters())


@scenario
def methods_of_two_instances(wrap):
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.shifts = factor, [0]

        @wrap
        def forward(self, x):
            return x * self.factor + self.shifts[0]

    a, b = Scaled(2), Scaled(3)
    outer = wrap(nn.Sequential(a, b))
    yield a(X), b(X), outer(X)
    a.factor = 4
    yield a(X), b(X), outer(X)
    b.shifts[0] = 1
    yield a(X), b(X), outer(X)


@scenario
def a_layer_used_twice(wrap):
    layer = nn.Linear(3, 3)
    step = wrap(training_step(nn.Sequential(layer, nn.Tanh(), layer), optim.SGD(layer.parameters(), 0.1)))
    yield [step(X) for _ in range(3)], layer.weight


@scenario
def python_side_effects(wrap):
    calls, losses, state, counter = 0, [], types.SimpleNamespace(mean=zeros(3)), itertools.count()

    def count(x):
        nonlocal calls
        calls += 1
        return x * calls

    def remember(x):
        state.mean = state.mean * 0.5 + x
        losses.append(x.sum()[None][0])

    functions = list(map(wrap, (count, remember, lambda x: x * next(counter))))
    for i in range(3):
        yield [f(X + i) is None or calls for f in functions], state.mean, list(losses), functions[2](X)


@scenario
def foreign_random_numbers(wrap):
    np.random.seed(0)
    random.seed(0)
    rng = np.random.default_rng(0)
    for f in (lambda x: x + np.random.rand(3), lambda x: x * random.random(), lambda x: x * rng.normal()):
        f = wrap(f)
        yield f(X), f(X), f(X)


@scenario
def generators(wrap):
    noise = wrap(lambda: schuss.rand(3))
    fixed = wrap(lambda: schuss.rand(3, generator=schuss.Generator(5)))
    yield noise(), noise(), fixed(), fixed()
    with schuss.random.using(schuss.Generator(1)):
        yield noise()
    schuss.manual_seed(0)
    yield noise()


@scenario
def writes_through_views(wrap):
    w = schuss.arange(6.0).reshape(2, 3)
    column = w[:, 1]

    def f():
        before, flat = w.clone(), w.view(-1)
        w[0] += 1
        w.data.mul_(2)
        w.T[2].zero_()
        return before, flat * 1, column * 1

    f = wrap(f)
    yield f(), f(), w, column


@scenario
def assigning_to_data(wrap):
    w = ones(3, requires_grad=True)

    def f():
        old = w.data
        w.data = w.data * 2
        return w.data - old

    f = wrap(f)
    yield f(), f(), w


@scenario
def writes_to_arguments_and_scratch_arrays(wrap):
    x = zeros(2, 3)
    f = wrap(lambda part: part.add_(1).sum())
    g = wrap(lambda: schuss.from_numpy(np.zeros(2)).add_(1) + tensor([1.0, 2.0]).add_(1))
    yield f(x[:, 0]), f(x[:, 0]), f(x[:, 2]), x, g(), g()


@scenario
def parameters_as_arguments(wrap):
    def descend(w):
        (w * w).sum().backward()
        with schuss.no_grad():
            w -= 0.1 * w.grad
        w.grad = None

    f, a, b = wrap(descend), ones(3, requires_grad=True), tensor(X, requires_grad=True)
    for w in (a, b, a, b):
        f(w)
    yield a, b


@scenario
def gradient_of_an_argument(wrap):
    f = wrap(lambda x: x.requires_grad_().square().sum().backward())
    for x in (X * 1, X * 2):
        f(x)
        f(x)
        yield x.grad


@scenario
def gradients_across_calls(wrap):
    layer = nn.Linear(3, 2)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    accumulate = wrap(lambda x: layer(x).square().sum().backward())
    halve = wrap(lambda: layer.weight.grad.mul_(0.5).sum())
    for step in (
        optimizer.step,
        wrap(optimizer.step),
        wrap(lambda: (optimizer.step(), optimizer.zero_grad())),
    ) * 2:
        optimizer.zero_grad()
        for i in range(3):
            accumulate(X + i)
        yield halve(), layer.weight.grad.clone()
        step()
        yield layer.weight, layer.weight.grad is None


@scenario
def a_gradient_that_is_held_follows_accumulation(wrap):
    layer = nn.Linear(3, 2)
    accumulate = wrap(lambda x: layer(x).square().sum().backward())
    accumulate(X)
    held = layer.weight.grad
    for i in range(3):
        accumulate(X + i)
    yield held.clone()
    wrap(lambda: layer.zero_grad(set_to_none=False))()
    yield held


@scenario
def grad_mode_and_derivatives(wrap):
    w = ones(3, requires_grad=True)
    f = wrap(lambda x: (x * x * w).sum())
    yield f(X).requires_grad, schuss.no_grad()(f)(X).requires_grad, schuss.grad(f)(X)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("play", SCENARIOS)
def test_compiled_gives_what_eager_gives(play):
    eager, compiled = observe(play, lambda f: f), observe(play, schuss.compile)
    assert len(eager) == len(compiled) > 0
    for expected, actual in zip(eager, compiled, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, strict=True)


def test_a_compiled_module_is_still_a_module():
    layer = nn.Linear(3, 2)
    model = nn.Sequential(schuss.compile(layer))
    assert [id(p) for p in model.parameters()] == [id(layer.weight), id(layer.bias)]
    assert copy.deepcopy(model)(X).tolist() == model(X).tolist()


def test_each_result_is_fresh():
    w = ones(3)
    for result in schuss.compile(lambda x: (x, w))(X):
        result.zero_()
    assert (X.tolist(), w.tolist()) == ([1, 2, 3], [1, 1, 1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * X[0].item(),
        lambda x: np.exp(x),
        lambda x: x.tolist(),
        lambda x: float(x[0]),
        lambda x: x[: x.argmax()],
        lambda x: x[x > 0],
    ],
)
def test_looking_at_a_value_points_at_the_line(f):
    with pytest.raises(TraceError, match=rf"test_tracing_traps.py\", line {f.__code__.co_firstlineno}\b"):
        schuss.compile(f)(X)


def test_shared_memory_that_is_written_is_refused():
    array = np.ones(3, "float32")
    w, alias = schuss.from_numpy(array), schuss.from_numpy(array[1:])
    add = schuss.compile(lambda x: w.add_(1) + x)
    add(X)
    for call in (
        lambda: add(w),
        lambda: add(array[::-1]),
        schuss.compile(lambda: w.add_(1)[1:] + alias),
        lambda: schuss.compile(lambda a, b: a.add_(1) + b)(w, w),
    ):
        with pytest.raises(TraceError, match="cannot keep the two in step"):
            call()
    assert array.tolist() == [2, 2, 2]


def test_changes_that_would_be_lost_are_refused():
    def reuse_scratch(x):
        scratch = np.ones(3)
        y = x * scratch
        scratch += 1
        return y

    with pytest.raises(TraceError, match="changes a NumPy array"):
        schuss.compile(reuse_scratch)(X)
    with pytest.raises(TraceError, match="list or dictionary"):
        schuss.compile(lambda x, found: found.append(x))(X, [])


def test_a_backward_pass_cannot_lead_out_of_the_function():
    w = ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="computed outside"):
        schuss.compile(lambda h: h.sum().backward())(w * 2)


def test_a_gradient_that_was_never_stored_is_not_read():
    model = network()
    schuss.compile(training_step(model, optim.SGD(model.parameters(), 0.1)))(X)
    with pytest.raises(RuntimeError, match="never stored"):
        _ = model[0].weight.grad
    model(X).sum().backward()
    with pytest.raises(RuntimeError, match="never stored"):
        optim.SGD(model.parameters()).step()
    model.zero_grad()
    assert model[0].weight.grad is None


def test_a_bad_label_is_named_and_updates_nothing():
    model = nn.Linear(3, 4)
    optimizer, before = optim.SGD(model.parameters(), 0.1), model.weight.tolist()

    @schuss.compile
    def step(y):
        optimizer.zero_grad()
        F.cross_entropy(model(X[None]), y).backward()
        optimizer.step()

    for label in (4, -3):
        with pytest.raises(IndexError, match=str(label)):
            step(tensor([label]))
    assert model.weight.tolist() == before


@pytest.mark.filterwarnings("error")
def test_an_ordinary_loop_is_not_traced_again():
    model = network()
    optimizer = optim.Adam(model.parameters())
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    step = schuss.compile(training_step(model, optimizer))
    for turn in range(30):
        model.train(turn % 2 == 0)
        step(X + np.random.rand())
        schedule.step()
    assert step.traces == 3  # one that made the optimiser's state, and one for each mode


def test_arrays_that_are_only_wrapped_and_unread_attributes_are_free_to_change():
    holder = types.SimpleNamespace(data=np.ones(3), turn=0)
    f = schuss.compile(lambda x: x * schuss.from_numpy(holder.data) / len(holder.data))
    for holder.turn in range(3):
        holder.data[:] = holder.turn
        assert f(X)[2].item() == holder.turn
    assert f.traces == 1


def test_printing_happens_every_time_and_is_warned_about_once(capsys):
    f = schuss.compile(lambda x: print("hello") or x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(20):
            f(X)
    assert capsys.readouterr().out == "hello\n" * 20
    assert [(w.category, w.filename) for w in caught] == [(schuss.SlowCompileWarning, __file__)]
    assert "prints" in str(caught[0].message)


@pytest.mark.filterwarnings("ignore::schuss.SlowCompileWarning")
def test_old_programs_are_dropped(interpreted):
    f = schuss.compile(lambda w: w * 2)
    first = nn.Parameter(ones(1))
    f(first)
    first = weakref.ref(first)
    for _ in range(100):
        f(nn.Parameter(ones(1)))
    gc.collect()
    assert first() is None


def test_assigning_to_data_settles_on_one_program(interpreted):
    p = nn.Parameter(X.clone())

    @schuss.compile
    def halve():
        p.data = p.data / 2

    for _ in range(5):
        halve()
    assert halve.traces <= 2 and p.tolist() == (X / 32).tolist()
