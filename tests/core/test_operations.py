"""Values, types and gradients against PyTorch. Each case is one expression that runs in both libraries."""

import zlib

import numpy as np
import pytest
import torch

import schuss
from schuss.core import tracing

ELEMENTWISE = """
a + v
a - 2
2 - a
a * i
i / 2
1 / p
a.detach() // 0.7
a % 0.7
i // 2
i % 3
-a
abs(a)
a ** 0
a ** 1
a ** 2
a ** 5
p ** -2
p ** 0.5
p ** -0.5
p ** 1.7
p ** a
2 ** a
i ** 3
abs(i) ** abs(i)
a.add(p, alpha=3)
a.addcmul(p, a, value=2)
a.addcdiv(a, p, value=2)
a.lerp(p, 0.3)
a.exp() + a.expm1() + p.log() + p.log1p() + p.log2() + p.log10()
a.sin() + a.cos() + a.tan() + a.tanh() + a.erf() + a.sinh() + a.cosh()
p.sqrt() + p.rsqrt() + p.reciprocal() + a.square()
a.floor() + a.ceil() + a.round() + a.sign()
i.exp()
abs(i).to(lib.uint8).sinh() + abs(i).to(lib.uint8).cosh()
a.add(abs(i).to(lib.uint8), alpha=200).addcmul(*[(m * 99).to(lib.uint8)] * 2)
a.clamp(-0.5, 0.5)
t.clamp(min=0)
t.clamp(max=1)
a.clamp(min=-p, max=p)
lib.maximum(t, t.flip(1))
lib.minimum(t, t.flip(1))
lib.where(m, a, 0.5)
a.masked_fill(m, -1)
(a > 0) & m | ~m ^ (a <= v)
(t == 1) | (t != 0) & (t >= 1) | (t < -1)
~i
m + m
m * i
lib.logical_and(i, m) | lib.logical_not(i)
lib.nan_to_num(t.detach() / 0)
(t / 0).isnan() ^ (t / 0).isinf() ^ (t / 0).isfinite()
t.relu()
a.sigmoid()
(a * 1e4).sigmoid()
a.softmax(0)
a.log_softmax(-1)
(a * 1e4).log_softmax(1)
c.logsumexp((0, 2))
a.logsumexp(1, keepdim=True)
a.float() * s
a.float() + i
i * s
i.int() + 1
i.int() + i
m + 1
m * 0.5
"""

REDUCTIONS = """
a.sum()
a.view_as(a.T) + a.T.reshape_as(a.T) + a.new_ones(3).expand_as(a.T) + a.new_zeros(1)
lib.hstack([a, a[:, :1]]).sum(0) + lib.hstack([v, s])
lib.vstack([a, v]).sum(1)
a.new_full((2,), 3) + a.new_tensor([1, 2]) * lib.pi
lib.Tensor([1, 2]) + lib.Tensor(3, 2).zero_()
lib.arange(3, device=a.device).to(device=lib.device("cpu"), dtype=lib.float)
[lib.Tensor(size).zero_() for size in (c.size(), c.shape[1:], (2,) + a.shape + (1,), s.shape)]
lib.Tensor((2, 3))
lib.Tensor(a) * 2
i.type(lib.float64)
i.type(a.type()) + a.type("torch.FloatTensor")
lib.normal(a.detach(), 0.0)
c.sum((0, -1), keepdim=True)
m.sum(0)
s.sum(0)
c.mean(1)
a.prod(1)
t.prod(0)
c.var((0, 1))
a.var(False)
a.std(1, correction=0, keepdim=True)
a.norm()
(a * 0).norm()
a.norm(1, dim=0)
t.norm(0.5)
m.any(()) ^ m.all(0)
a.norm(3, dim=1)
a.norm(float("inf"))
t.max()
t.min()
t.amax(1)
t.amin((0, 1), keepdim=True)
t.max(1)
t.min(0, keepdim=True)
t.max(a)
t.argmax()
t.argmin(1)
(t / 0).argmax(1)
m.any(0) & m.all(0)
c.cumsum(2)
i.cumsum(0)
a.sort(1)
a.topk(2, dim=1)
a.argsort(dim=0, descending=True)
"""

PRODUCTS = """
a @ a.T
c @ v
v @ c.mT
v @ v
c @ a.T
a @ c.mT
c[:, None] @ c.mT
i @ i.T
lib.outer(v, v)
lib.dot(v, v)
lib.einsum("bij,ij->b", c, a)
lib.einsum("...j,kj", c, a)
lib.einsum("bij,kl->l", c, a)
lib.einsum("ij->ji", a)
lib.einsum("ii->i", a[:, :3])
lib.einsum("ii", a[:, :3])
lib.einsum("iji->ji", c[:, :, :2])
lib.einsum("iii->i", c[:, :2, :2])
lib.einsum("bij,kj,k->ib", c, a, v[:3])
lib.einsum("ij,ij->ij", a[:1], a)
"""

SHAPES = """
c.reshape(-1, 6)
c.permute(2, 0, 1).reshape(4, -1)
c.flatten(1).unflatten(1, (2, -1))
c.transpose(0, -1).contiguous().view(-1)
c.movedim(0, 2)
a[:1].squeeze().unsqueeze(-1)
v.expand(2, 3, -1)
a.repeat(2, 1, 3)
a.repeat_interleave(2, dim=1)
c.flip(0, 2)
c.roll((1, -1), (1, 2))
a.roll(5)
a.split(3, dim=1)
a.split([1, 2])
c.chunk(2, 1)
c.unbind(2)
list(a)
c.narrow(2, 1, 2)
lib.cat([a, p[:1], a[:0]])
lib.cat([a, i], 1)
lib.stack([a, p, a], -1)
c.tril(1) + c.triu(-1)
v.diag()
a.diag()
lib.meshgrid(v, v[:2], indexing="xy")
lib.eye(3, 4) + lib.linspace(0, 1, 4) + lib.arange(1, 3, 0.5) + lib.full((3, 1), 2)
lib.arange(9, 2, -3)
lib.arange(0.5, 7.5, 2.5, dtype=lib.long)
lib.linspace(4.3, -3, 50, dtype=lib.long)
lib.linspace(2, 3, 1)
lib.tensor([i[0, :1], i[1, :1]])
lib.full((2,), np.sqrt(2))
lib.zeros_like(i) + lib.ones_like(i)
"""

INDEXING = """
c[1]
c[-1, 1:, ::2]
c[..., None, 2]
c[:, 5:]
a[1:] * a[:-1]
a[:, ::2] + a[:, 1::2]
a[k]
a[:, k]
a[[0, 2], [-1, 1]]
a[k[:, None], k]
c[k % 2, :, k]
c[0, :, k]
c[:, k, k]
c[..., k[0]]
c[k[2], :, [1, 2]]
c[k[2], k[0], k[1]]
a[[]]
a[m]
c[:, m]
a[m[:, 0]]
a.gather(1, abs(i) % 4)
a.index_select(1, abs(k))
a.scatter(1, (abs(i) % 4)[:, :1], p[:, :1])
a.scatter(1, (abs(i) % 4)[:, :1], 2.0)
a.scatter_add(0, abs(i) % 3, p)
m.nonzero()
"""

WRITES = """
y += p
y *= p
y *= y.clone()
y /= p
y.exp_()
y.relu_()
y.clamp_(-0.5, 0.5)
y.copy_(v)
y[0] = v
y[0] += 1
y[1].mul_(v)
y[:, ::2] = p[:, :2]
y.T[1:].zero_()
y.view(-1)[3:7] = v
y[[2, 0]] = p[:2]
y[:, [2, 0]] += 1
y[[0, 1], [1, 1]] = v[:2]
y = y.detach(); y.T[[2, 0]] = p.detach()[:, 0]
y[m] = 0.5
y[m] = p[m]
y[m[:, 0]] = 2
y.masked_fill_(m, 3)
row = y[1]; y += p; y = row * 2
row = y[1]; row *= 2; y = y * row.clone()
z = lib.zeros(3, 4, dtype=y.dtype); row = z[1]; z += y; y = row
z = y.T.reshape(-1); z += 1
z = y.T.contiguous(); z += 1
z = y[:, ::2].reshape(-1); z += 1
z = y.T.reshape(2, 2, 3); z *= 2
z = y[:, :3].reshape(-1); z += 1
z = y[:1].T.contiguous(); z += 1
lib.einsum('ii->i', y[:, :3]).zero_()
y.retain_grad(); y.mul_(3); y.sum().backward(); y = y.grad
y = y * p; p.requires_grad_(False)
y[k[0]] += v
y[k[0]][k[1]] = 1
y = y.detach(); y[k[2]][1:].mul_(2)
row = y[k[0]]; y += p; y = row * 2
row = y[k[0]][1:]; y[k[3]].add_(v); y = row * 2
y = c * 1; y[k[2], :, [1, 2]] = p[:, :2]
y.diagonal(1).mul_(v[:3])
y.T.diagonal(-1).add_(v[:3])
y.fill_diagonal_(2)
y.unsqueeze_(0).transpose_(0, 2).squeeze_(2).t_().mul_(p)
z = y[1:]; z.unsqueeze_(0).mul_(v)
y.detach_().mul_(p)
y = y.detach().resize_(2, 4).resize_as_(v).add(1)
y.masked_fill_(value=2, mask=m).mul_(other=p).clip_(max=1)
y.add_(2, p).sub_(3, v).addcmul_(0.5, p, a).addcdiv_(-2, a, p)
y = i.clone(); y <<= 2; y >>= 1
"""

SPELLINGS = """
a.sum(axis=1, keepdims=True)
lib.cat([a, p], axis=1)
lib.mean(input=a, axis=0)
lib.max(input=a, other=p)
lib.where(condition=m, input=a, other=p)
lib.addcmul(a, tensor2=p, tensor1=v, value=2)
lib.gather(index=k[None] % 3, dim=0, input=a)
lib.softmax(input=a, axis=0)
lib.atan2(other=p, input=a)
lib.mm(a, mat2=p.T)
lib.zeros(size=(2, 3), layout=lib.strided, pin_memory=False)
lib.zeros_like(a, memory_format=lib.preserve_format)
a.reshape(shape=(2, 6)).permute(dims=(1, 0)).repeat(repeats=(1, 2))
a.scatter(dim=1, index=abs(i) % 4, value=3)
a.split(split_size=3, dim=1)
a.swapaxes(axis0=0, axis1=1).arccosh().nan_to_num().detach()
a.new_zeros(size=(2,), dtype=lib.long), a.new_ones(2), a.new_full((2,), 3), i.new_tensor([1.5])
a.new(2, 3).zero_(), i.new([1, 2]), a.new(), a.new(v.size()).fill_(1)
a.to("cpu", lib.float32, False, True), a.to(lib.float64, copy=True).zero_(), a
lib.add(a.detach(), 1, out=lib.zeros(3, 4)), lib.arange(3, out=i.new())
lib.max(a.detach(), 1, out=(a.new_zeros(3), i.new()))
(i << 2) + (abs(i) >> k % 3) + (1 << k % 3)
reversed(a)
lib.vander(v.detach()), lib.vander(k, 2, True), lib.arange(end=3)
a.repeat_interleave(k[:3] % 3, 0, output_size=4)
lib.bincount(k % 3, v.detach(), minlength=3)
"""

EXPRESSIONS = (ELEMENTWISE + REDUCTIONS + PRODUCTS + SHAPES + INDEXING + SPELLINGS).split("\n")
CASES = [f"y = {line}" for line in EXPRESSIONS if line]
CASES += [f"y = a * 1; {line}" for line in WRITES.split("\n") if line]
SHAPED_BY_VALUES = ("y = a[m", "c[:, m]", "nonzero", "p[m]")


def operands(case):
    rng = np.random.default_rng(zlib.crc32(case.encode()))
    return {
        "a": rng.normal(size=(3, 4)),
        "c": rng.normal(size=(2, 3, 4)),
        "v": rng.normal(size=4),
        "s": np.array(1.5),
        "p": rng.uniform(0.5, 2, (3, 4)),
        "t": np.array([[1.0, 0, 1, -2], [0, 0, 2, 2], [-2, 1, -2, 3]]),  # with ties and zeros
        "i": rng.integers(-4, 5, (3, 4)),
        "k": np.array([2, -1, 0, 2]),
        "m": rng.random((3, 4)) < 0.5,
    }


def evaluate(lib, case, tensors):
    """The results, and then the gradients of a fixed combination of them."""
    scope = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
    floats = [x for x in scope.values() if x.requires_grad]
    scope |= {"lib": lib, "np": np}
    exec(case, scope)
    results = list(scope["y"]) if isinstance(scope["y"], tuple | list) else [scope["y"]]
    weighted = [(y.flatten() * (lib.arange(y.numel()) % 5 - 1)).sum() for y in results if y.requires_grad]
    if weighted:
        sum(weighted).backward()
    return [y.detach() for y in results] + [lib.zeros_like(x) if x.grad is None else x.grad for x in floats]


def assert_same(ours, theirs, case):
    assert len(ours) == len(theirs), case
    for x, y in zip(ours, theirs, strict=True):
        tolerance = 1e-5 if "float()" in case or y.numpy().dtype == np.float32 else 1e-9
        np.testing.assert_allclose(x.numpy(), y.numpy(), tolerance, tolerance, err_msg=case, strict=True)


def in_library(lib, case):
    return {name: lib.tensor(array) for name, array in operands(case).items()}


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_eager_agrees_with_pytorch(case):
    assert_same(*(evaluate(lib, case, in_library(lib, case)) for lib in (schuss, torch)), case)


@pytest.mark.parametrize("case", [c for c in CASES if not any(part in c for part in SHAPED_BY_VALUES)])
def test_traced_agrees_with_eager(case, interpreted):
    tensors = in_library(schuss, case)
    traced = schuss.compile(evaluate)(schuss, case, tensors)
    assert_same(traced, evaluate(schuss, case, tensors), case)


@pytest.mark.parametrize("seed", range(40))
def test_random_indexing_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    array = rng.normal(size=rng.integers(1, 6, rng.integers(1, 5)))
    key = []
    for length in array.shape[: rng.integers(1, array.ndim + 1)]:
        start, stop = rng.integers(-7, 7, 2)
        indices = rng.integers(-length, length, 3)
        key += [[slice(start, stop, rng.choice([-2, -1, 1, 3]))], [indices], [slice(None), None]][
            rng.integers(3)
        ]
    x, key = schuss.tensor(array), tuple(key)
    np.testing.assert_array_equal(x[key].numpy(), array[key], strict=True)
    x[key] = array[key] = rng.normal(size=array[key].shape)
    np.testing.assert_array_equal(x.numpy(), array)


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("a + c.mT", ValueError, r"\(3, 4\) and \(2, 4, 3\)"),
        ("lib.where(m, a, v[:3])", ValueError, r"\(3, 4\) and \(3,\)"),
        ("a @ a", ValueError, r"\(3, 4\) and \(3, 4\)"),
        ("lib.einsum('ij,jk', a, a)", ValueError, r"\(3, 4\) and \(3, 4\)"),
        ("lib.cat([a, a.T])", ValueError, r"\(3, 4\) and \(4, 3\)"),
        ("lib.stack([a, v])", ValueError, r"\(3, 4\) and \(4,\)"),
        ("a.reshape(5, -1)", ValueError, r"\(3, 4\).*\(5, -1\)"),
        ("v.add_(a)", ValueError, r"\(3, 4\).*\(4,\)"),
        ("a[:0].amax(0)", ValueError, "no elements"),
        ("a.sum(2)", IndexError, "no dimension 2"),
        ("a[3]", IndexError, "Index 3"),
        ("a[k * 2]", IndexError, "Index 4"),
        ("a[k - 3]", IndexError, "Index -4"),
        ("a[0, 0, 0]", IndexError, "too many"),
        ("a[v]", TypeError, "integers"),
        ("a.gather(1, m)", TypeError, "integers"),
        ("i // (k + 1)", IndexError, "divided by zero"),
        ("i % 0", IndexError, "divided by zero"),
        ("i.add_(0.5)", TypeError, "float32.*int64"),
        ("m - m", TypeError, "booleans"),
        ("a + 'text'", TypeError, "str"),
        ("v.expand(2, 4).zero_()", RuntimeError, "repeats its elements"),
    ],
)
@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
def test_errors_name_the_cause(expression, error, message, wrapper, interpreted):
    with pytest.raises(error, match=message):
        wrapper(lambda scope: eval(expression, {"lib": schuss, **scope}))(in_library(schuss, ""))
    assert tracing.active() is None


def test_softmax_family_is_stable():
    x = schuss.tensor([[1e4, -1e4, -np.inf], [0.0, -np.inf, 0.0]], requires_grad=True)
    (
        x.softmax(1)[:, 0].sum() + x.log_softmax(1)[:, 0].sum() + x.logsumexp(1).sum() + x.sigmoid().sum()
    ).backward()
    assert x.softmax(1).tolist() == [[1, 0, 0], [0.5, 0, 0.5]]
    assert x.grad.tolist() == [[1, 0, 0], [1.5, 0, 0]]
    assert schuss.full((2,), -np.inf).logsumexp(0).item() == -np.inf


@pytest.mark.parametrize("end", [3, 2.5, np.float32(3), np.int32(3)])
def test_arange_takes_the_number_in_a_tensor(end):
    ours, theirs = (lib.arange(lib.tensor(1), lib.tensor(end)).numpy() for lib in (schuss, torch))
    np.testing.assert_array_equal(ours, theirs, strict=True)
