"""Random Python around a step. One thing changes between calls, and every way in must follow eager code.

A program hides a few numbers behind random layers of closures, containers and classes. `PROGRAM_SEEDS=2000`
runs more of them.
"""

import os
import random
import textwrap

import numpy as np
import pytest

import schuss
from schuss import optim
from schuss.core.jit.guards import backstop
from schuss.nn import functional as F

SEEDS = int(os.environ.get("PROGRAM_SEEDS", "24"))
X = np.random.default_rng(0).standard_normal((8, 3), np.float32)

HEADER = """
import argparse, collections, contextlib, dataclasses, functools, operator, types
import numpy as np
from schuss import nn
"""

# How to hold `value`: statements that make `box`, ways to read from `@`, and a statement that replaces it.
HOLDERS = [
    (
        "box = [0, value]",
        ["@[1]", "@[-1]", "[v for v in @][1]", "next(reversed(@))", "(lambda a, b: b)(*@)"],
        "box[1] = new",
    ),
    (
        "box = {'k': value}",
        ["@['k']", "@.get('k')", "[*@.values()][0]", "(lambda k: k)(**@)"],
        "box['k'] = new",
    ),
    ("box = collections.UserDict(k=value)", ["@['k']", "dict(@)['k']"], "box.update(k=new)"),
    ("box = collections.ChainMap({}, {'k': value})", ["@['k']"], "box['k'] = new"),
    ("box = collections.deque([value])", ["@[0]", "tuple(@)[-1]"], "box.append(new); box.popleft()"),
    ("box = np.array([None]); box[0] = value", ["@[0]", "@.item()"], "box[0] = new"),
    ("box = types.ModuleType('m'); box.k = value", ["@.k", "getattr(@, 'k')"], "box.k = new"),
    (
        "box = argparse.Namespace(k=value)",
        ["@.k", "vars(@)['k']", "@.__dict__['k']", "operator.attrgetter('k')(@)"],
        "box.k = new",
    ),
    (
        "box = dataclasses.make_dataclass('D', 'k', slots=True)(value)",
        ["@.k", "getattr(@, 'K'.lower())"],
        "box.k = new",
    ),
    ("box = nn.Identity(); box.k = [value]", ["@.k[0]", "getattr(@, 'k', None)[0]"], "box.k[0] = new"),
    ("class C: k = [value]\nclass box(C): pass", ["@.k[0]", "@().k[0]"], "box.k = [new]"),
    ("class C: k = [value]\nbox = C()", ["@.k[0]", "type(@).k[0]"], "C.k = [new]"),
    (
        "class C:\n @property\n def k(self): return self._k\nbox = C(); box._k = value",
        ["@.k"],
        "box._k = new",
    ),
    ("class C(dict): __getattr__ = dict.__getitem__\nbox = C(k=value)", ["@.k", "@['k']"], "box['k'] = new"),
    (
        "class C:\n def __getitem__(self, key): return value\nbox = C()",
        ["@[0]"],
        "C.__getitem__ = lambda self, key: new",
    ),
    (
        "class B:\n def get(self): return value\n"
        "class C(B):\n def get(self): return super().get()\nbox = C()",
        ["@.get()"],
        "B.get = lambda self: new",
    ),
    (
        "box = lambda: value",
        ["@()", "[*map(operator.call, [@])][0]"],
        "box.__closure__[0].cell_contents = new",
    ),
    ("box = lambda v=value: v", ["@()"], "box.__defaults__ = (new,)"),
    ("box = eval('lambda: v', {'v': value})", ["@()"], "box.__globals__['v'] = new"),
    (
        "box = eval('lambda: v', {'v': value})",
        ["@()"],
        "box.__globals__[name := f'v{id(box.__code__)}'] = new; "
        "box.__code__ = eval(f'lambda: {name}').__code__",
    ),
    ("box = functools.partial(lambda v: v, v=value)", ["@()", "@.keywords['v']"], "box.keywords['v'] = new"),
    ("held = [value]\ndef box(): yield from held", ["next(@())", "[*@()][0]"], "held[0] = new"),
    ("held = [value]\nbox = functools.cache(lambda: held[0])", ["@()"], "held[0] = new; box.cache_clear()"),
]

USES = [
    "class Net(nn.Linear):\n def forward(self, x): return super().forward(x * {0}) + {1}\nmodel = Net(3, 1)",
    "model = nn.Linear(3, 1)\nmodel.register_forward_hook(lambda m, args, y: y * {0} + {1})",
    "class Net(nn.Linear):\n def forward(self, x): return self.rest(super().forward(x))\n"
    "model = Net(3, 1); model.rest = lambda y: y * {0} + {1}",
]


class Program:
    """Two numbers, each at the end of a chain of holders. Any link of a chain can be replaced."""

    def __init__(self, seed):
        self.random, self.scope = random.Random(seed), {}
        exec(HEADER, self.scope)
        self.chains = {name: self.random.choices(HOLDERS, k=self.random.randint(1, 4)) for name in ("a", "b")}
        self.setters = {name: self.rebuilt(name, 0, 0.5) for name in self.chains}
        schuss.manual_seed(0)
        exec(self.random.choice(USES).format(*map(self.reading, self.chains)), self.scope)
        self.model = self.scope["model"]

    def reading(self, name):
        for _, readings, _ in self.chains[(text := name)]:
            text = self.random.choice(readings).replace("@", f"({text})")
            if self.random.random() < 0.3:  # through a variable
                text = f"(lambda it: it)({text})"
        return text

    def rebuilt(self, name, depth, number):
        """Makes the chain anew from `depth` on, and gives the functions that replace its links."""
        value, setters = number, []
        for making, _, replacing in reversed(self.chains[name][depth:]):
            body = f"{making}\ndef replace(new): {replacing}\nreturn box, replace"
            exec(f"def make(value):\n{textwrap.indent(body, '    ')}", self.scope)
            value, replace = self.scope["make"](value)
            setters.insert(0, replace)
        outer = self.setters[name][:depth] if depth else []
        outer[-1](value) if outer else self.scope.update({name: value})
        return outer + setters

    def change(self, *_):
        name = self.random.choice(list(self.chains))
        depth = self.random.randint(0, len(self.chains[name]))
        self.setters[name] = self.rebuilt(name, depth, self.random.uniform(0.2, 0.9))


def own_loop(program, wrap):
    optimizer, x = optim.SGD(program.model.parameters(), 0.1), schuss.tensor(X)

    @wrap
    def step(x):
        optimizer.zero_grad()
        F.mse_loss(program.model(x), x[:, :1]).backward()
        optimizer.step()

    for _ in range(4):
        for half in (x[:4], x[4:]):
            step(half)
        program.change()


def with_fit(program, calls):
    optimizer = optim.SGD(program.model.parameters(), 0.1)
    options = {
        "loss": F.mse_loss,
        "optimizer": optimizer,
        "batch_size": 4,
        "shuffle": False,
        "progress": False,
    }
    for _ in range(calls):
        schuss.fit(program.model, X, X[:, :1], epochs=4 // calls, callbacks=program.change, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_way_in_follows_a_change(seed, monkeypatch):
    monkeypatch.setattr(backstop, "_FIRST_SHARE", 1e-9)  # the guards alone must do it
    own_loop(expected := Program(seed), lambda step: step)
    for train in (lambda p: own_loop(p, schuss.compile), lambda p: with_fit(p, 1 + seed % 2)):
        train(program := Program(seed))
        for actual, wanted in zip(program.model.parameters(), expected.model.parameters(), strict=True):
            np.testing.assert_allclose(actual.numpy(), wanted.numpy(), atol=1e-5)
    for _ in range(4):
        wanted = program.model(schuss.tensor(X[:1])).numpy()
        for _ in range(3):
            np.testing.assert_allclose(schuss.predict(program.model, X[:1]), wanted, atol=1e-5)
        program.change()
    assert program.model._predictor.dispatcher.traces <= 4  # and none of it by tracing at every call
