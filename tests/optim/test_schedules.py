import numpy as np
import pytest
import torch

import schuss
from schuss import optim
from schuss.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:The epoch parameter")


def optimizer_of(lib, kind="Adam", **options):
    groups = [{"params": [lib.zeros(1, requires_grad=True)], "lr": rate} for rate in (0.1, 0.02)]
    return getattr(lib.optim, kind)(groups, **options)


def settings(optimizer):
    return [(group["lr"], group["betas"][0]) for group in optimizer.param_groups]


def written_for_pytorch(module):
    class WarmUp(module._LRScheduler):
        def __init__(self, optimizer, length, then=None, last_epoch=-1):
            self.length, self.then, self.shape = length, then, lambda share: share**2
            super().__init__(optimizer, last_epoch)

        def get_lr(self):
            if self.last_epoch < self.length:
                return [base * self.shape(self._step_count / self.length) for base in self.base_lrs]
            self.then.step()
            return [group["lr"] for group in self.optimizer.param_groups]

    class Floored(module.StepLR):
        def get_lr(self):
            return [max(rate, 0.004) for rate in super().get_lr()]

    return WarmUp, Floored


IN_PYTORCH = {
    "constant": lambda m, o: [m.ConstantLR(o, 0.5, 4)],
    "polynomial": lambda m, o: [m.PolynomialLR(o, 20, 0.9)],
    "multiplicative": lambda m, o: [m.MultiplicativeLR(o, lambda k: 1 - 0.5 / k)],
    "restarts": lambda m, o: [m.CosineAnnealingWarmRestarts(o, 7, eta_min=0.001)],
    "growing restarts": lambda m, o: [m.CosineAnnealingWarmRestarts(o, 2, 3)],
    "cyclic": lambda m, o: [m.CyclicLR(o, [0.01, 0], 0.5, 4, 3, "triangular2")],
    "fading cyclic": lambda m, o: [m.CyclicLR(o, 0.01, [0.5, 1], 4, mode="exp_range", gamma=0.9)],
    "scaled cyclic": lambda m, o: [m.CyclicLR(o, 0.01, 1, 4, scale_fn=lambda k: 1 / k, cycle_momentum=False)],
    "three phases": lambda m, o: [m.OneCycleLR(o, 1.0, 30, three_phase=True)],
    "chain": lambda m, o: [m.ChainedScheduler([m.ConstantLR(o, 0.1, 3), m.ExponentialLR(o, 0.9)])],
    "a subclass": lambda m, o: [written_for_pytorch(m)[0](o, 5, m.ExponentialLR(o, 0.9))],
    "a subclass of a schedule": lambda m, o: [written_for_pytorch(m)[1](o, 3, 0.5)],
    "step": lambda m, o: [m.StepLR(o, 4, 0.5)],
    "milestones": lambda m, o: [m.MultiStepLR(o, [3, 11], 0.3)],
    "exponential": lambda m, o: [m.ExponentialLR(o, 0.9)],
    "cosine": lambda m, o: [m.CosineAnnealingLR(o, 25, 0.001)],
    "warm-up": lambda m, o: [m.LinearLR(o, 0.1, total_iters=7)],
    "functions": lambda m, o: [m.LambdaLR(o, [lambda k: 1 / (1 + k), lambda k: k if k < 3 else 2])],
    "one cycle": lambda m, o: [m.OneCycleLR(o, [1.0, 0.5], 30)],
    "one linear cycle": lambda m, o: [m.OneCycleLR(o, 1.0, None, 6, 5, 0.45, "linear", False)],
    "sequence": lambda m, o: [m.SequentialLR(o, [m.LinearLR(o, 0.1), m.CosineAnnealingLR(o, 25)], [5])],
    "chained": lambda m, o: [m.LinearLR(o, 0.2), m.ExponentialLR(o, 0.9)],
    "one cycle without a climb": lambda m, o: [m.OneCycleLR(o, 1.0, 30, pct_start=0.0)],
    "one cycle without a fall": lambda m, o: [m.OneCycleLR(o, 1.0, 30, pct_start=1.0)],
}

KINDS = [
    lambda m, o: m.StepLR(o, 3, 0.5),
    lambda m, o: m.MultiStepLR(o, [0, 2, 2, 7], 0.7),
    lambda m, o: m.ExponentialLR(o, 0.9),
    lambda m, o: m.CosineAnnealingLR(o, 4),
    lambda m, o: m.CosineAnnealingLR(o, 6, 0.001),
    lambda m, o: m.LinearLR(o, 0.25, total_iters=4),
    lambda m, o: m.LinearLR(o, 1.0, 0.0, 3),
    lambda m, o: m.LambdaLR(o, lambda k: min(k / 4, 1)),
    lambda m, o: m.SequentialLR(o, [KINDS[7](m, o), KINDS[4](m, o), KINDS[1](m, o)], [4, 9]),
    lambda m, o: m.OneCycleLR(o, 0.3, 60),
    lambda m, o: m.ConstantLR(o, 0.5, 3),
    lambda m, o: m.PolynomialLR(o, 5, 2),
    lambda m, o: m.CosineAnnealingWarmRestarts(o, 3, 2),
]


@pytest.mark.parametrize("seed", range(100))
def test_schedules_that_are_chained_stacked_and_overridden_follow_pytorch(seed):
    def run(lib):
        rng, optimizer, schedules = np.random.default_rng(seed), optimizer_of(lib), []
        for _ in range(10):
            if not schedules or rng.random() < 0.3:
                schedules.append(KINDS[rng.integers(len(KINDS))](lib.optim.lr_scheduler, optimizer))
            elif rng.random() < 0.3:
                optimizer.param_groups[0]["lr"] = 0.05
            stepped = [schedules[k] for k in set(rng.integers(len(schedules), size=2))]
            for schedule in stepped * rng.integers(3):
                schedule.step()
                yield from schedule.get_last_lr()
                schedule.load_state_dict(schedule.state_dict())
            yield from (group[name] for group in optimizer.param_groups for name in ("lr", "initial_lr"))

    np.testing.assert_allclose(list(run(schuss)), list(run(torch)), rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize(("first", "second", "early"), [(7, 3, True), (3, 7, False)])
def test_a_schedule_does_not_take_a_rate_of_zero_for_its_base(first, second, early):
    def run(lib):
        optimizer, module = optimizer_of(lib), lib.optim.lr_scheduler
        schedule = KINDS[first](module, optimizer)
        following = KINDS[second](module, optimizer) if early else None
        rates = [schedule.step() or schedule.get_last_lr() for _ in range(4)]
        following = following or KINDS[second](module, optimizer)
        return rates + [following.step() or following.get_last_lr() for _ in range(3)]

    np.testing.assert_allclose(run(schuss), run(torch), atol=1e-15)
    assert min(run(schuss)[-1]) > 0


@pytest.mark.parametrize("plateau", [False, True])
def test_a_group_that_is_added_later_is_scheduled_too(plateau):
    def run(lib):
        optimizer, module = optimizer_of(lib), lib.optim.lr_scheduler
        schedule = module.ReduceLROnPlateau(optimizer, patience=1) if plateau else KINDS[0](module, optimizer)
        for count in range(9):
            if count == 4:
                optimizer.add_param_group({"params": [lib.zeros(1, requires_grad=True)]})
            schedule.step(*[-1.0 + count // 2] * plateau)
        return settings(optimizer)

    np.testing.assert_allclose(run(schuss), run(torch))


@pytest.mark.parametrize("schedule", [lambda step: 0.5, "cosine", "one_cycle"])
def test_the_schedule_of_one_fit_neither_reads_nor_leaves_an_initial_rate(schedule):
    model, x = schuss.nn.Linear(1, 1), np.ones((4, 1), np.float32)
    optimizer = optim.SGD(model.parameters(), 0.1)
    group, options = optimizer.param_groups[0], {"optimizer": optimizer, "schedule": schedule}
    for noted in ({}, {"initial_lr": 7.0}):
        group.update(noted)
        schuss.fit(model, x, x, loss=schuss.nn.MSELoss(), epochs=2, progress=False, **options)
        assert (group["lr"], group.get("initial_lr")) == (0.1, noted.get("initial_lr"))


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_follows_pytorch(name):
    records = []
    for lib in (schuss, torch):
        optimizer = optimizer_of(lib)
        schedules = IN_PYTORCH[name](lib.optim.lr_scheduler, optimizer)
        records.append([settings(optimizer)])
        for _ in range(29):
            for schedule in schedules:
                schedule.step()
            records[-1].append(settings(optimizer))
    np.testing.assert_allclose(*records, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_a_saved_state_carries_on_and_a_table_looks_ahead(name, tmp_path):
    first, second = (IN_PYTORCH[name](lr_scheduler, optimizer_of(schuss))[-1] for _ in range(2))
    first.advance(4)
    schuss.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(schuss.load(tmp_path / "state"))
    planned = second.table(np.arange(1, 9))[:, :2]
    for schedule in (first, second):
        np.testing.assert_allclose([schedule.step() or schedule.get_last_lr() for _ in range(8)], planned)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("StepLR", (3, 0.5)),
        ("MultiStepLR", ([3, 8],)),
        ("ExponentialLR", (0.9,)),
        ("LinearLR", (0.1, 1, 7)),
        ("ConstantLR", (0.5, 6)),
        ("PolynomialLR", (9, 2)),
        ("CosineAnnealingLR", (9,)),
        ("CosineAnnealingWarmRestarts", (4, 2)),
        ("LambdaLR", (lambda k: 1 / (1 + k),)),
        ("OneCycleLR", (1.0, 20)),
    ],
)
def test_resuming_and_jumping_follow_pytorch(kind, arguments):
    def run(lib):
        optimizer, made = optimizer_of(lib), getattr(lib.optim.lr_scheduler, kind)
        made(optimizer, *arguments).step()
        schedule = made(optimizer, *arguments, last_epoch=2)
        jumps = [None, None, None, 1.5 if kind.endswith("Restarts") else 1, None, 8, None]
        return [schedule.get_last_lr()] + [schedule.step(to) or schedule.get_last_lr() for to in jumps]

    np.testing.assert_allclose(run(schuss), run(torch), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("name", ["one cycle", "cosine", "step", "cyclic"])
def test_pytorchs_own_state_carries_on(name):
    theirs, ours = (IN_PYTORCH[name](lib.optim.lr_scheduler, optimizer_of(lib))[0] for lib in (torch, schuss))
    for _ in range(5):
        theirs.step()
    ours.load_state_dict(theirs.state_dict())
    np.testing.assert_allclose(ours.step() or ours.get_last_lr(), theirs.step() or theirs.get_last_lr())


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_fit_drives_a_schedule_that_has_no_closed_form(interval):
    def trained(kind, factor):
        schuss.manual_seed(0)
        model, x = schuss.nn.Linear(1, 1), np.arange(8, dtype=np.float32)[:, None] / 8
        optimizer = optim.SGD(model.parameters(), 0.1)
        options = {"optimizer": optimizer, "schedule": kind(optimizer, factor, interval=interval)}
        schuss.fit(model, x, -x, loss=schuss.nn.MSELoss(), epochs=3, batch_size=2, progress=False, **options)
        return model.weight.item(), optimizer.param_groups[0]["lr"]

    expected = trained(lr_scheduler.ExponentialLR, 0.8)
    assert trained(lr_scheduler.MultiplicativeLR, lambda count: 0.8) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"mode": "max", "cooldown": 2, "min_lr": 0.005}])
def test_plateau_follows_pytorch(options):
    scores, records = np.random.default_rng(0).random(40), []
    for lib in (schuss, torch):
        schedule = lib.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer_of(lib), patience=2, factor=0.5, **options
        )
        records.append([schedule.step(score) or schedule.get_last_lr() for score in scores])
    assert records[0] == records[1]
    assert records[0][-1][0] < 0.1


def test_a_saved_schedule_carries_on():
    first, second = (lr_scheduler.OneCycleLR(optimizer_of(schuss), 1.0, 20) for _ in range(2))
    for _ in range(7):
        first.step()
    second.load_state_dict(first.state_dict())
    assert settings(second.optimizer) == settings(first.optimizer)


def test_a_schedule_drives_a_compiled_step_without_tracing_it_again():
    weight = schuss.zeros(1, dtype=schuss.float64, requires_grad=True)
    optimizer = optim.HeavyBall([weight], 1.0)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda k: k + 1, momentum=lambda k: k / 10)

    @schuss.compile
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    expected = move = 0
    for k in range(8):
        step()
        schedule.step()
        move = k / 10 * move - (k + 1)
        expected += move
    assert weight.item() == pytest.approx(expected)
    assert step.traces <= 2
    with pytest.raises(RuntimeError, match="after that function"):
        schuss.compile(schedule.step)()


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.StepLR(o, 0),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 0),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1),
        lambda o: lr_scheduler.OneCycleLR(o, [0.1] * 3, 10),
        lambda o: lr_scheduler.LambdaLR(o, lambda k: -1),
        lambda o: lr_scheduler.LambdaLR(o, momentum=lambda k: 1),
        lambda o: lr_scheduler.ExponentialLR(o, 0.9, interval="batch"),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=2),
    ],
)
def test_bad_schedules_are_refused(make):
    with pytest.raises(ValueError, match=r"needs|must be"):
        make(optimizer_of(schuss))
