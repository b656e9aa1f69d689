"""What guards notice, what they leave free to change, and what happens where they cannot see."""

import argparse
import array
import collections
import configparser
import contextlib
import contextvars
import dataclasses
import datetime
import enum
import functools
import itertools
import logging
import math
import operator
import os
import queue
import random
import secrets
import sys
import threading
import time
import types
import typing
import uuid
import warnings
import weakref

import numpy as np
import pytest

import schuss
from schuss import nn, optim, transforms
from schuss.core.jit import dispatcher
from schuss.core.jit.guards import backstop
from schuss.nn import functional as F

pytestmark = pytest.mark.usefixtures("interpreted")

X = schuss.tensor([[1.0, -2.0, 3.0], [-0.5, 0.25, 2.0]])


@pytest.fixture(autouse=True)
def no_backstop(monkeypatch):
    """Or it could pass a test in the guards' place."""
    monkeypatch.setattr(backstop, "_FIRST_SHARE", 1e-9)


def sets(owner, name, value):
    return lambda: setattr(owner, name, value)


def puts(container, key, value):
    return lambda: container.__setitem__(key, value)


# Each gives a function, and a change after which it computes something else.


def mappings():
    for kind in (collections.UserDict, collections.ChainMap, collections.OrderedDict, collections.Counter):
        table = kind({"k": 1})
        yield (lambda x, table=table: x * table["k"]), puts(table, "k", 2)
    table = {"k": 1}
    for view in (types.MappingProxyType(table).values(), table.values()):
        yield (lambda x, view=view: x * sum(view)), lambda: table.update(k=table["k"] + 1)
    parser = configparser.ConfigParser()
    parser["a"] = {"k": "1"}
    yield (lambda x: x * parser.getint("a", "k")), puts(parser["a"], "k", "2")


def long_containers():
    for long in (list(range(200)), dict.fromkeys(range(200), 0), array.array("d", [0] * 9), np.zeros(99_999)):
        yield (lambda x, long=long: x * long[len(long) - 1]), puts(long, len(long) - 1, 7)


def surroundings():
    variable, local, event = contextvars.ContextVar("k", default=1), threading.local(), threading.Event()
    yield (lambda x: x * variable.get()), lambda: variable.set(2)
    yield (lambda x: x * getattr(local, "k", 1)), sets(local, "k", 2)
    yield (lambda x: x * event.is_set()), event.set
    yield (
        (lambda x: x * int(os.getenv("SCHUSS_TEST_FACTOR", "1"))),
        puts(os.environ, "SCHUSS_TEST_FACTOR", "2"),
    )
    del os.environ["SCHUSS_TEST_FACTOR"]


def reflection():
    class Slotted:
        __slots__ = ("k1",)

    for kind, read in itertools.product(
        (argparse.Namespace, Slotted),
        (
            lambda c: getattr(c, f"k{1}"),
            lambda c: getattr([c][0], f"k{1}"),
            lambda c: [c][0].k1,
            lambda c: int("{0.k1}".format(c)),  # noqa: UP030, UP032
            lambda c: operator.attrgetter("inner.k1")(types.SimpleNamespace(inner=c)),
            lambda c: (lambda *args, **kwargs: kwargs["c"].k1)(**{"c": c}),  # noqa: PIE804
            lambda c: weakref.ref(c)().k1 if hasattr(c, "__weakref__") else c.k1,
        ),
    ):
        (holder := kind()).k1 = 1
        yield (lambda x, holder=holder, read=read: x * read(holder)), sets(holder, "k1", 2)


def absent_attributes():
    class Base:
        k = 1

    class Derived(Base):
        k = 5

        def inherited(self):
            return super().k

    def attempt(x):
        try:
            return x * current().k
        except AttributeError:
            return x

    def current():
        return settings

    settings, derived = types.SimpleNamespace(m=1), Derived()
    yield attempt, sets(settings, "k", 2)
    yield (lambda x: x * current().__dict__["m"]), sets(settings, "m", 2)
    yield (lambda x: x * derived.inherited()), sets(Base, "k", 2)


def patterns():
    settings = argparse.Namespace(k=1)

    def f(x):
        match settings:
            case argparse.Namespace(k=k):
                return x * k

    yield f, sets(settings, "k", 2)


def functions():
    def g(x, k=1, *, m=1):
        return x * k + m

    yield (lambda x: g(x)), sets(g, "__defaults__", (2,))
    yield (lambda x: g(x)), puts(g.__kwdefaults__, "m", 2)
    yield (lambda x: g(x)), sets(g, "__code__", (lambda x, k=1, *, m=1: x - k).__code__)
    leaky = functools.partial(F.leaky_relu, negative_slope=0.1)
    yield (lambda x: leaky(x)), puts(leaky.keywords, "negative_slope", 0.5)


def caches():
    for cache in (functools.cache, functools.lru_cache(4)):
        source = [1]
        settings = cache(lambda source=source: types.SimpleNamespace(k=source[0]))
        yield (lambda x, settings=settings: x * settings().k), sets(settings(), "k", 2)
        source[0] = 3
        yield (lambda x, settings=settings: x * settings().k), settings.cache_clear


def classes():
    class Base:
        k = 1

        def __call__(self, x):
            return x * self.k

    class Derived(Base):
        pass

    yield Derived(), sets(Base, "k", 2)
    yield Derived(), sets(Derived, "k", 3)
    yield (lambda x: Derived()(x)), sets(Derived, "k", 4)
    yield transforms.Compose([Derived()]), sets(Derived, "__call__", lambda self, x: -x)
    yield (instance := Derived()), sets(instance, "__class__", Base)


def layers():
    class Scaled(nn.Linear):
        @schuss.no_grad()
        def forward(self, x):
            return x * self.settings["k"]

    class Plain(nn.Tanh):
        pass

    model = nn.Sequential(Scaled(3, 3), nn.LeakyReLU(0.1), Plain())
    model[0].settings = {"k": 1}
    yield model, puts(model[0].settings, "k", 0.5)
    yield model, lambda: vars(model[1]).update(negative_slope=0.5)
    yield model, sets(Plain, "forward", lambda self, x: x)
    inner = schuss.compile(model[0])
    yield (lambda x: x * inner.settings["k"]), puts(model[0].settings, "k", 3)
    with pytest.MonkeyPatch.context() as patch:
        k = [2]
        yield model, lambda: patch.setattr(nn.LeakyReLU, "forward", lambda self, x: x * k[0])
        yield model, puts(k, 0, 3)


def optimisers():
    weight = nn.Parameter(schuss.zeros(3))
    optimizer = optim.SGD([{"params": [weight], "extra": [1]}], 1, momentum=0.5)

    def velocity(x):
        """It leaves the state as it finds it, once the momentum has settled."""
        before, weight.grad = optimizer.state[weight].get("momentum_buffer", 0) * 1, x[0] * 0
        optimizer.step()
        return x * optimizer.param_groups[0]["extra"][0] + before

    yield velocity, puts(optimizer.param_groups[0]["extra"], 0, 2)


def names_play_no_part():
    values = np.ones(3, np.float32)

    def tensor(array):
        return schuss.from_numpy(array / array.sum())

    yield (lambda x: x * tensor(values)), puts(values, 0, 5)
    for package in ("code", "trace", "numpy", "schuss_extras"):
        scope = {"__name__": f"{package}.model", "__file__": np.__file__, "k": 1}
        exec("def f(x): return x * k", scope)
        yield scope["f"], puts(scope, "k", 2)


def imports():
    package, module = types.ModuleType("a_package"), types.ModuleType("a_package.settings")
    package.__path__, package.settings, module.k = [], module, 1
    with pytest.MonkeyPatch.context() as patch:
        for each in (package, module):
            patch.setitem(sys.modules, each.__name__, each)
        for line in ("from .settings import k", "import a_package.settings; k = a_package.settings.k"):
            exec(f"def f(x):\n {line}\n return x * k", scope := {"__package__": "a_package"})
            yield scope["f"], sets(module, "k", module.k + 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "cases",
    [
        *(
            mappings,
            long_containers,
            surroundings,
            reflection,
            absent_attributes,
            patterns,
            functions,
            caches,
        ),
        *(classes, layers, optimisers, names_play_no_part, imports),
    ],
)
def test_a_change_is_noticed_at_the_next_call_and_costs_nothing_until_then(cases):
    for f, change in cases():
        compiled = schuss.compile(f)
        before = [compiled(X).tolist() for _ in range(3)][-1]
        traces = compiled.traces
        assert compiled(X).tolist() == before and compiled.traces == traces
        change()
        assert compiled(X).tolist() == f(X).tolist() != before


def test_arguments_that_compare_equal_may_still_differ():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        k: float = dataclasses.field(compare=False)

    f = schuss.compile(lambda x, settings: x * settings.k)
    assert [f(X, Settings(k))[0, 0].item() for k in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert f.traces == 2


@pytest.mark.parametrize(
    "clear", [lambda state: state.clear(), lambda state: next(iter(state.values())).clear()]
)
def test_an_optimiser_whose_state_is_cleared_starts_afresh(clear):
    def run(wrap):
        weight = nn.Parameter(X.clone())
        optimizer = optim.Adam([weight], 0.1)
        step = wrap(lambda: (optimizer.zero_grad(), weight.square().sum().backward(), optimizer.step()))
        for count in range(8):
            step()
            if count == 4:
                clear(optimizer.state)
        return weight.numpy()

    np.testing.assert_allclose(run(schuss.compile), run(lambda f: f), rtol=1e-6)


def test_what_native_code_hides_is_read_at_every_call(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame, path = pandas.DataFrame({"k": [1.0]}), tmp_path / "k.txt"
    from_frame = schuss.compile(lambda x: x * frame["k"].sum())
    from_file = schuss.compile(lambda x: x * float(path.read_text()))
    for k in (1, 1, 1, 2, 3):
        frame.loc[0, "k"] = k
        path.write_text(str(k))
        assert from_frame(X)[0, 0].item() == from_file(X)[0, 0].item() == k


def sources_of_variation():
    """Those that draw give the same graph nearly always, so that only their guards can tell."""
    counter, waiting, rng = itertools.count(), queue.SimpleQueue(), np.random.default_rng(0)
    numbers = (n for n in range(99))
    for number in range(99):
        waiting.put(number)
    return [
        *(random.random, np.random.rand, rng.random, time.time, time.monotonic_ns, waiting.get),
        *(functools.partial(next, counter), counter.__next__, lambda: [*itertools.islice(numbers, 1)]),
        *(lambda: random.Random().random(), lambda: np.random.default_rng().random(), uuid.uuid4),
        *(lambda: np.random.Generator(np.random.PCG64()).random(), lambda: secrets.randbelow(9)),
        *(lambda: datetime.datetime.now(), lambda: next(map(random.Random, [None])), schuss.Generator),
    ]


@pytest.mark.parametrize("draw", sources_of_variation())
def test_a_source_of_variation_is_asked_at_every_call(draw):
    f = schuss.compile(lambda x: x if draw() is not None else -x)
    with pytest.warns(schuss.SlowCompileWarning, match="traced again at every call"):
        for _ in range(12):
            f(X)
    assert f.traces == 12


def test_a_function_that_stops_varying_is_compiled_again():
    settings = types.SimpleNamespace(noisy=True)
    f = schuss.compile(lambda x: x * random.random() if settings.noisy else x)
    with pytest.warns(schuss.SlowCompileWarning):
        for _ in range(20):
            f(X)
    settings.noisy = False
    for _ in range(40):
        f(X)
    assert f.traces < 40


@pytest.mark.filterwarnings("error")
def test_ordinary_python_settles():
    class Mode(enum.Enum):
        SUM = 1

    @dataclasses.dataclass
    class Result:
        value: typing.Any

    Pair, log, mode = collections.namedtuple("Pair", "a b"), logging.getLogger(__name__), Mode.SUM
    mask = functools.lru_cache(lambda n: schuss.ones(n).cumsum(0))

    @schuss.compile
    def f(x):
        import math as imported

        log.debug("shape %s", x.shape)
        with contextlib.nullcontext(), np.errstate(all="ignore"):
            table = np.linspace(0, 1, 3) * np.sqrt(2 / np.pi) + np.linalg.norm(np.eye(2)) + np.pad([1], 1)
        if isinstance(x, typing.Sequence | np.ndarray) or mode is not Mode(1):
            raise TypeError(f"not {type(x).__name__}")
        total = functools.reduce(operator.add, (x * a for a, _ in itertools.product((1, 2), "ab")))
        return Pair(Result(total).value, math.pi).a * table * mask(3) * imported.e

    for _ in range(20):
        f(X)
    assert f.traces <= 3  # the first ones fill caches


@pytest.mark.filterwarnings("error")
def test_what_the_step_does_not_read_is_free_to_change():
    class Net(nn.Sequential):
        def forward(self, x, **options):
            with contextlib.suppress(ImportError):
                import a_faster_kernel  # noqa: F401
            layers = [getattr(self, f"{place}") for place in range(len(self))]
            x = getattr(F, "ReLU".lower())(getattr(schuss, "tan" + "h")(layers[0](x)))
            return super().forward(x) if not hasattr(self, "head") else self.head(x)

    class Trainer:
        def __init__(self):
            self.model, self.rng, self.step = Net(nn.Linear(3, 3)), np.random.default_rng(), 0
            self.optimizer, self.state = optim.Adam(self.model.parameters()), {"k": 1.0, "seen": 0}
            self.model.global_step, self.model.losses = 0, []

        @schuss.compile
        def train(self, x):
            self.optimizer.zero_grad()
            loss_of(self, x).backward()
            self.optimizer.step()

    def loss_of(trainer, x):
        return trainer.model(x, **{}).sum() * trainer.state["k"] * trainer.state.get("m", 1)  # noqa: PIE804

    trainer = Trainer()
    for trainer.step in range(20):
        trainer.train(X)
        trainer.model.global_step += 1
        trainer.model.losses.append(trainer.rng.random())
        trainer.state.update(seen=trainer.step, k=float("1"))
    assert Trainer.train.traces == 2  # the first makes the optimiser's state


def test_a_debugger_sees_a_trace_and_gets_its_place_back():
    def debugger(frame, event, argument):
        seen.append(frame.f_code)

    seen, f = [], lambda x: x + 1

    outer = sys.gettrace()
    sys.settrace(debugger)
    try:
        compiled = schuss.compile(f)
        for _ in range(4):
            compiled(X)
        assert sys.gettrace() is debugger and f.__code__ in seen and compiled.traces == 2
    finally:
        sys.settrace(outer)


def test_an_object_that_cannot_be_inspected_only_goes_unguarded():
    class Secretive:
        k = 1

        @property
        def __dict__(self):
            raise RuntimeError("no")

    secretive = Secretive()
    f = schuss.compile(lambda x: x * secretive.k)
    for secretive.k in (1, 2, 3):
        assert f(X)[0, 0].item() == secretive.k


# The backstop


@pytest.fixture
def seconds(monkeypatch):
    """A clock that a trace moves on by a millisecond."""
    now = [0.0]

    def read():
        now[0] += 1e-3 * (sys._getframe(1).f_code.co_name == "traced")
        return now[0]

    monkeypatch.setattr(backstop, "_FIRST_SHARE", 0.008)
    for module in (backstop, dispatcher):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=read))
    return now


def unseen_changes(patch):
    layer = nn.LeakyReLU(0.1)
    yield layer, lambda: object.__setattr__(layer, "negative_slope", 0.5)
    namespace = vars(layer := nn.LeakyReLU(0.1))
    yield layer, puts(namespace, "negative_slope", 0.5)
    yield (lambda x: x.tanh()), lambda: patch.setattr(schuss.Tensor, "tanh", schuss.sigmoid)


@pytest.mark.parametrize("way", [schuss.compile, lambda f: functools.partial(schuss.predict, Calling(f))])
def test_the_backstop_finds_what_no_guard_sees(way, seconds, monkeypatch):
    for f, change in unseen_changes(monkeypatch):
        compiled, x = way(f), X[:1].numpy()
        for _ in range(5):
            compiled(x)
        change()
        with pytest.warns(schuss.StaleTraceWarning, match="computes something else"):
            for _ in range(20):
                seconds[0] += 1
                compiled(x)
        assert compiled(x).tolist() == f(X[:1]).tolist()
        monkeypatch.setattr(schuss.Tensor, "tanh", schuss.tanh)
        assert compiled(x).tolist() == f(X[:1]).tolist()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_the_backstop_takes_under_a_hundredth_of_the_time_at_widening_intervals(seconds, monkeypatch):
    times, record = [], dispatcher.Dispatcher.record
    monkeypatch.setattr(
        dispatcher.Dispatcher,
        "record",
        lambda *args: times.append(seconds[0]) or record(*args),
    )
    f = schuss.compile(lambda x: x * schuss.tensor([1.0, 2.0, 3.0]))
    with warnings.catch_warnings(action="error"):
        for _ in range(5000):
            seconds[0] += 1e-3
            f(X)
    gaps = np.diff(times)
    assert 4 < len(times) < 0.01 * seconds[0] / 1e-3 and (np.diff(gaps) > -1e-9).all() and f.traces == 1


@pytest.mark.parametrize("place", ["subclass", "mixin", "class", "instance", "tensor"])
def test_code_within_an_optimisers_step_is_followed(place, monkeypatch):
    settings, plain, subtract = {"scale": 1.0}, optim.SGD.update, schuss.Tensor.sub_

    def update(self, group, slopes, everyone):
        plain(self, group, [each._replace(gradient=each.gradient * settings["scale"]) for each in slopes], [])

    bases = {"subclass": (optim.SGD,), "mixin": (type("Mixin", (), {"update": update}), optim.SGD)}
    own = {"update": update} if place == "subclass" else {}
    weight = nn.Parameter(schuss.zeros(2))
    optimizer = (type("Mine", bases[place], own) if place in bases else optim.SGD)([weight], 1.0)
    if place == "class":
        monkeypatch.setattr(optim.SGD, "update", update)
    elif place == "instance":
        optimizer.update = functools.partial(update, optimizer)
    elif place == "tensor":
        monkeypatch.setattr(schuss.Tensor, "sub_", lambda x, y: subtract(x, y * settings["scale"]))

    @schuss.compile
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    for settings["scale"] in (1.0, 1.0, 1.0, 10.0):
        step()
    assert weight.tolist() == [-13, -13]
