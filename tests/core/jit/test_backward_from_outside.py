"""A compiled function with `backward()` outside it, held against the same function run eagerly."""

import copy
import dataclasses
import warnings

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.compiler import Program
from schuss.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error")


def agree(scenario):
    """`scenario(wrap)` gives tensors or None, the same whether `wrap` compiles or not."""
    runs = []
    for wrap in (lambda f: f, schuss.compile):
        schuss.manual_seed(0)
        runs.append(scenario(wrap))
    assert runs[0]
    for expected, found in zip(*runs, strict=True):
        if expected is None:
            assert found is None
        else:
            np.testing.assert_allclose(found.detach(), expected.detach(), rtol=1e-4, atol=1e-5)


def gradients(*models):
    return [weight.grad for model in models for weight in model.parameters()]


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


@pytest.fixture
def programs(monkeypatch):
    """The graphs that have been compiled."""
    graphs, build = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda self, g, *a: graphs.append(g) or build(self, g, *a))
    return graphs


def test_training_with_batch_norm_and_dropout():
    def scenario(wrap):
        layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        model = wrap(nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(12, 2)))
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(schuss.randn(5, 2, 4, 4)), schuss.randint(2, (5,))).backward()
            optimizer.step()
        assert getattr(model, "traces", 1) == 1
        return list(model.state_dict().values())

    agree(scenario)


def test_several_calls_before_one_backward_pass_and_arguments_with_a_history():
    def scenario(wrap):
        generator, critic = wrap(mlp()), wrap(mlp())
        for _ in range(2):
            fake = generator(schuss.randn(5, 3))
            (critic(schuss.randn(5, 3)).mean() - critic(fake.detach()).square().mean()).backward()
            critic(critic(fake)).sum().backward()
        return gradients(generator, critic)

    agree(scenario)


def test_a_new_leaf_at_every_call_is_traced_for_only_a_few_times():
    def scenario(wrap):
        model, found = wrap(mlp()), []
        for _ in range(12):
            x = schuss.randn(5, 3, requires_grad=True)
            model(x).square().sum().backward()
            found.append(x.grad)
        assert getattr(model, "traces", 0) <= 3
        return found + gradients(model)

    agree(scenario)


def test_what_only_an_unused_result_depends_on_gets_no_gradient():
    def scenario(wrap):
        trunk, first, second = mlp(), nn.Linear(3, 1), nn.Linear(3, 1)

        @wrap
        def heads(x):
            h = trunk(x)
            return {"first": first(h), "second": (second(h) * 0).sqrt(), "label": h.argmax(1)}

        heads(schuss.randn(5, 3))["first"].sum().backward()
        return gradients(trunk, first, second)

    agree(scenario)


def test_retained_graphs_and_chosen_inputs():
    def scenario(wrap):
        model = mlp()
        x = schuss.randn(5, 3, requires_grad=True) * 2
        y = wrap(model)(x)
        (slope,) = schuss.autograd.grad(y[:, 0].sum(), x, retain_graph=True)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="freed"):
            y.sum().backward()
        return [slope, *gradients(model)]

    agree(scenario)


def test_a_buffer_that_is_written_and_never_read():
    def scenario(wrap):
        layer = nn.utils.spectral_norm(nn.Linear(3, 4))
        wrap(layer)(schuss.randn(5, 3)).square().sum().backward()
        return [*gradients(layer), *layer.buffers()]

    agree(scenario)


def test_a_loop():
    def scenario(wrap):
        model = nn.LSTM(3, 4)
        run, x = wrap(model), schuss.randn(3, 2, 3)
        run(x)[0].square().sum().backward()
        run(x)[1][1].sum().backward()
        return gradients(model)

    agree(scenario)


def test_changing_sizes():
    def scenario(wrap):
        model, found = wrap(nn.Sequential(nn.Linear(4, 2), nn.Softmax(1))), []
        for lengths in (5, 9), (7, 11), (6, 12):
            inputs = [schuss.randn(2, length, 4, requires_grad=True) for length in lengths]
            sum(model(x * 2).square().mean() for x in inputs).backward()
            found += [x.grad for x in inputs]
        assert getattr(model, "traces", 0) <= 2
        return found + gradients(model)

    agree(scenario)


def test_attention_saves_no_scores(programs):
    def scenario(wrap):
        operands = [schuss.randn(1, 2048, 4, requires_grad=True) for _ in range(3)]
        wrap(F.scaled_dot_product_attention)(*operands).square().sum().backward()
        return [x.grad for x in operands]

    agree(scenario)
    assert max(np.prod(node.shape) for graph in programs for node in graph.outputs) == 2048 * 4


def test_a_captured_history_counts_once():
    def scenario(wrap):
        w = schuss.randn(3, requires_grad=True)
        z = w.exp()
        (wrap(lambda x: x * z * w)(schuss.randn(3)) + z).sum().backward()
        return [w.grad]

    agree(scenario)


def test_a_captured_tensor_that_gains_a_history():
    def scenario(wrap):
        w, buffer = schuss.randn(3, requires_grad=True), schuss.ones(3)
        f = wrap(lambda x: x * buffer * w)
        f(schuss.randn(3))
        buffer.copy_(w.exp())
        f(schuss.randn(3)).sum().backward()
        return [w.grad]

    agree(scenario)


def test_a_sparse_gradient_stays_sparse():
    def scenario(wrap):
        table = nn.Embedding(6, 2, sparse=True)
        wrap(table)(schuss.tensor([4, 1, 4])).square().sum().backward()
        assert table.weight.grad.is_sparse
        return [table.weight.grad.to_dense()]

    agree(scenario)


def test_results_inside_objects():
    @dataclasses.dataclass
    class Output:
        policy: object
        value: schuss.Tensor

    def scenario(wrap):
        model, found = mlp(), []

        @wrap
        def act(x):
            model.latest = schuss.distributions.Normal(model(x), 1.0)
            return Output(schuss.distributions.Categorical(logits=model(x)), x.sum())

        for _ in range(4):
            output = act(schuss.randn(5, 3))
            (output.policy.entropy().sum() + model.latest.log_prob(output.value).sum()).backward()
            found += output.policy.probs, output.value
        assert getattr(act, "traces", 0) <= 2
        return found + gradients(model)

    agree(scenario)


def test_results_and_arguments_may_be_written_to():
    def scenario(wrap):
        layer = nn.Linear(3, 3)
        f = wrap(lambda h: layer(h.relu_()))
        for _ in range(2):
            h = layer(schuss.randn(5, 3))
            y = f(h)
            y.mul_(2)
            (y.sum() + h.square().sum()).backward()
        return gradients(layer)

    agree(scenario)


@pytest.mark.parametrize("earlier_passes", [0, 1])
def test_a_weight_that_was_written_before_the_backward_pass_is_refused(earlier_passes):
    model = schuss.compile(mlp())
    for _ in range(earlier_passes):
        model(schuss.randn(5, 3)).sum().backward()
    y = model(schuss.randn(5, 3))
    with schuss.no_grad():
        model[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_a_second_derivative_from_outside_is_refused_with_the_cure():
    model = schuss.compile(mlp())
    with pytest.raises(RuntimeError, match="_orig_mod"):
        model(schuss.randn(5, 3)).sum().backward(create_graph=True)


@pytest.mark.parametrize(
    "ask",
    [
        lambda x, loss: x.retain_grad(),
        lambda x, loss: x.register_hook(print),
        lambda x, loss: schuss.autograd.grad(loss, x),
        lambda x, loss: loss.backward(inputs=x),
    ],
)
def test_a_gradient_that_partly_stays_inside_is_refused(ask):
    weight = schuss.ones(3, requires_grad=True)

    @schuss.compile
    def stages():
        hidden = weight * 2
        return hidden, hidden.square()

    hidden, squares = stages()
    ask(squares, squares.sum())
    with pytest.raises(RuntimeError, match="stays within the program"):
        ask(hidden, (squares + hidden).sum())


def test_a_derivative_taken_inside_has_a_gradient_outside():
    def scenario(wrap):
        model = mlp()

        @wrap
        def slope(x):
            x = x.detach().requires_grad_()
            return schuss.autograd.grad(model(x).sum(), x, create_graph=True)[0]

        slope(schuss.randn(5, 3)).square().sum().backward()
        return gradients(model)

    agree(scenario)


def test_what_a_functions_backward_reads_is_guarded():
    class Reverse(schuss.autograd.Function):
        scale = 1.0
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: -Reverse.scale * g)

    def scenario(wrap):
        layer = nn.Linear(3, 2)
        f = wrap(lambda x: Reverse.apply(layer(x)))
        for Reverse.scale in (1.0, 1.0, 3.0):
            f(schuss.randn(5, 3)).square().sum().backward()
        return gradients(layer)

    agree(scenario)


def test_hooks_run_in_each_backward_pass_on_its_values():
    def scenario(wrap):
        model, seen = mlp(), []

        @wrap
        def f(x):
            h = model(x)
            h.register_hook(lambda g: seen.append(schuss.tensor(g.sum().item())))
            return h.tanh()

        model[0].weight.register_hook(lambda g: g * 2)
        x = schuss.randn(5, 3, requires_grad=True)
        y = f(x * 2)
        assert not seen
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        wrap(model)(x.detach()).sum().backward()
        return [*seen, x.grad, *gradients(model)]

    agree(scenario)


def test_tensors_that_a_forward_hook_collects_have_their_history():
    def scenario(wrap):
        model, features = mlp(), []
        model[1].register_forward_hook(lambda module, args, output: features.append(output))
        x = schuss.randn(5, 3, requires_grad=True)
        (wrap(model)(x * 2).sum() + features[0].square().sum()).backward()
        return [x.grad, *gradients(model)]

    agree(scenario)


def test_evaluation_and_whole_steps_save_nothing(programs):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)

    @schuss.compile
    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    evaluate = schuss.compile(model)
    for _ in range(3):
        loss, _ = step(schuss.randn(5, 3)), evaluate(schuss.randn(5, 3))
    assert {len(graph.outputs) for graph in programs} == {1}
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()


def test_it_is_still_a_module():
    model = mlp()
    compiled = schuss.compile(model, mode="max-autotune", fullgraph=True, dynamic=False, backend="inductor")
    assert isinstance(compiled, nn.Sequential)
    assert compiled._orig_mod is model
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert (len(compiled), compiled[0], list(compiled)) == (3, model[0], list(model))
    assert compiled.to("cpu").eval() is compiled
    twin = copy.deepcopy(compiled)
    twin(schuss.randn(5, 3)).sum().backward()
    assert twin.traces == 1
    assert twin[0].weight.grad is not None
    assert model[0].weight.grad is None


def test_it_is_a_decorator_with_options():
    assert schuss.compile(mode="reduce-overhead")(lambda x: x + 1).traces == 0
    assert schuss.compile(disable=True)(abs) is abs


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mask = nn.Linear(3, 3), schuss.ones(3, 3).tril()
        self.penalty = None

    def forward(self, x):
        self.masked = self.layer.weight * self.mask
        self.maps = [F.linear(x, self.masked).softmax(-1)]
        self.layer.bias.data *= self.mask[1]
        y = self.layer(self.maps[0])
        self.penalty = y.square().mean()
        return y


def test_kept_tensors_are_assigned_by_each_call_and_have_their_history():
    def scenario(wrap):
        model, found = wrap(Keeper()), []
        optimizer = optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            optimizer.zero_grad()
            (model(schuss.randn(5, 3)).sum() + model.penalty).backward()
            optimizer.step()
            found += model.masked, model.maps[0], model.penalty
        assert getattr(model, "traces", 0) <= 2
        return found + list(model.parameters())

    agree(scenario)


def test_kept_tensors_in_a_whole_step_and_under_the_backstop(monkeypatch):
    def scenario(wrap):
        model, found = Keeper(), []
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        for _ in range(12):
            step(schuss.randn(5, 3))
            found += model.masked, model.maps[0]
        assert getattr(step, "traces", 0) <= 3
        return found

    monkeypatch.setattr("schuss.core.jit.guards.backstop.Backstop.is_due", lambda self: True)
    agree(scenario)


def test_kept_tensors_under_fit():
    schuss.manual_seed(0)
    model, x = Keeper(), schuss.randn(4, 3)
    twin = copy.deepcopy(model)
    options = {"loss": F.mse_loss, "batch_size": 4, "shuffle": False, "progress": False}
    schuss.fit(model, x, x, optimizer=optim.SGD(model.parameters(), 0.1), epochs=80, **options)
    optimizer = optim.SGD(twin.parameters(), 0.1)
    for _ in range(80):
        optimizer.zero_grad()
        F.mse_loss(twin(x), x).backward()
        optimizer.step()
    np.testing.assert_allclose(model.maps[0].detach(), twin.maps[0].detach(), atol=1e-4)


def test_a_kept_tensor_that_the_library_has_read_is_still_an_input():
    def scenario(wrap):
        layer = nn.Linear(3, 3, bias=False)
        layer.bias = schuss.zeros(3)

        @wrap
        def f(x):
            y = layer(x)
            layer.bias = y.mean(0).detach()
            return y

        with warnings.catch_warnings(action="ignore"):
            return [f(schuss.randn(5, 3)) for _ in range(4)]

    agree(scenario)
