import importlib
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import schuss

without_gpu = pytest.mark.skipif(schuss.cuda.is_available(), reason="asks what happens with no GPU")


def outcome(lib, program):
    """The value of the last of the statements, which semicolons separate."""
    names = {"torch": lib, "nn": lib.nn, "np": np, "x": lib.arange(6.0).reshape(2, 3)}
    *statements, last = program.replace("from torch", f"from {lib.__name__}").split("; ")
    with warnings.catch_warnings(action="ignore"):
        exec("\n".join(statements), names)
        value = eval(last, names)
    return (value.tolist(), value.type(), value.requires_grad) if lib.is_tensor(value) else value


@without_gpu
@pytest.mark.parametrize(
    "program",
    [
        "torch.FloatTensor([[1, 2]])",
        "torch.FloatTensor(np.array([0.1, 2]))",
        "torch.LongTensor(2, 3).zero_()",
        "torch.DoubleTensor(x.size()).fill_(1)",
        "torch.ByteTensor()",
        "torch.BoolTensor([1, 0])",
        "x.type(torch.LongTensor)",
        "[isinstance(x, kind) for kind in (torch.FloatTensor, torch.LongTensor, torch.cuda.FloatTensor)]",
        "from torch.autograd import Variable, grad; v = Variable(x, requires_grad=True); grad(v.sum(), v)[0]",
        "from torch.autograd import Variable; Variable(x.requires_grad_() * 2)",
        "from torch.autograd import Variable; v = Variable(x); x += 1; v.tolist(), isinstance(x, Variable)",
        "from torch.backends import cudnn; cudnn.benchmark = False; torch.backends.cudnn.benchmark",
        "torch.cuda.manual_seed_all(1); torch.cuda.empty_cache(); torch.cuda.device_count()",
        "torch.accelerator.is_available(), torch.accelerator.current_accelerator(check_available=True)",
        "x.to(torch.device('cpu'), non_blocking=True, memory_format=torch.preserve_format)",
        "torch.set_default_dtype(torch.float32); torch.get_default_dtype() == x.dtype != torch.bfloat16",
        "isinstance(x.dtype, torch.dtype), isinstance(x.shape, torch.Size), torch.Size([2, 3]) == x.shape",
        "s = torch.get_rng_state(); a = torch.rand(3); torch.set_rng_state(s); a.equal(torch.rand(3))",
        "torch.autocast('cuda', dtype=torch.float16)(lambda: x @ x.T)()",
        "torch.amp.autocast('cpu', enabled=False)(lambda: x @ x.T)()",
        "w = nn.Parameter(x); s = torch.cuda.amp.GradScaler(); o = torch.optim.SGD([w], lr=1); "
        "s.scale(w.sum()).backward(); s.unscale_(o); s.step(o); s.update(); w.detach()",
        "from torch.nn.modules.batchnorm import _BatchNorm; isinstance(nn.BatchNorm2d(1), _BatchNorm)",
        "from torch.nn.modules.utils import _pair; _pair(1), _pair([2, 3])",
        "from torch.nn.parameter import Parameter; Parameter is nn.Parameter",
        "from torch.utils.checkpoint import checkpoint; checkpoint(torch.mul, x, x, use_reentrant=False)",
        "from torch.distributed import init_process_group, is_initialized; is_initialized()",
        "d = torch.device('cuda:1'); d.type, d.index, str(d), isinstance(x.device, torch.device)",
        "m = nn.DataParallel(nn.BatchNorm1d(3)); list(m.state_dict()), tuple(m(x).shape)",
        "torch.cosine_similarity(x, x.flip(1)).round(decimals=4)",
        "a = [x, x[0] + 1]; torch._foreach_addcmul_(a, a, torch._foreach_mul(a, [2, 3]), 0.5); a[1]",
        "torch._foreach_add_([x], [x + 1], alpha=2); torch._foreach_lerp_([x], [x * 0], 0.5); x",
        "torch.manual_seed(7); torch.initial_seed(), torch.seed() == torch.initial_seed()",
        "a = torch.random.fork_rng()(torch.rand)(2); a.equal(torch.rand(2))",
        "torch.relu_(torch.conv1d(x[None], x[None, :, :2] - 2, None, 1, 1))",
        "import pickle; pickle.loads(pickle.dumps(torch.LongTensor))([1])",
        "torch.jit.script(nn.ReLU())(x - 2)",
    ],
)
def test_boilerplate_gives_pytorchs_result(program, monkeypatch):
    # Importing `op_db`, as other tests do, freezes PyTorch's flags.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "flags_frozen", lambda: False)
    assert outcome(schuss, program) == outcome(torch, program)


@pytest.mark.parametrize(
    ("program", "cure"),
    [
        ("torch.autocast('cpu', dtype=torch.bfloat16)(lambda: x)()", "precision="),
        ("torch.amp.GradScaler('cpu')", "enabled=False"),
        ("x.to(torch.bfloat16)", "float32"),
        ("torch.HalfTensor([1])", "float32"),
        ("torch.set_default_dtype(torch.float64)", "model.double"),
        ("torch.set_default_tensor_type(torch.DoubleTensor)", "model.double"),
        ("torch.set_default_device('cuda')", r"\.to\(device\)"),
        ("torch.distributed.init_process_group('gloo')", "comm="),
        ("from torch.nn.parallel import DistributedDataParallel as DDP; DDP(nn.ReLU())", "comm="),
        ("x.share_memory_()", "comm="),
        ("x.half()", "precision="),
        ("x.as_strided((1,), (1,))", "unfold"),
        ("torch.kl_div", "nn.functional.kl_div"),
        ("torch.fft.rfft(x)", "numpy.fft"),
        ("from torch import onnx; onnx.export", "export_onnx"),
        ("from torch import view_as_real; 0", "imaginary"),
    ],
)
def test_what_would_change_a_result_raises_with_the_cure(program, cure):
    with pytest.raises((NotImplementedError, TypeError, AttributeError, ImportError), match=cure):
        outcome(schuss, program)


@without_gpu
def test_a_gpu_can_be_named_and_not_used():
    named = schuss.device("cuda")
    for use in (lambda: schuss.ones(1).to(named), lambda: schuss.cuda.FloatTensor(1)):
        with pytest.raises(schuss.DeviceError):
            use()


@pytest.mark.parametrize("path", ["", ".nn", ".nn.functional", ".optim", ".ones(1, 1)"])
def test_each_of_pytorchs_names_is_there_or_says_what_to_use(path):
    ours, theirs = (eval(f"lib{path}", {"lib": lib}) for lib in (schuss, torch))
    for name in dir(theirs):
        if not name.startswith("_") and not hasattr(ours, name):
            with pytest.raises(AttributeError, match=rf"no attribute '{name}'\. \w+"):
                getattr(ours, name)


def test_a_mistyped_name_or_path_is_simply_missing():
    assert not any(hasattr(module, "nothing") for module in (schuss, schuss.cuda, schuss.utils))
    assert not hasattr(schuss.cuda, "cupy") and not hasattr(schuss, "np")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("schuss.backends.nothing")


def test_importing_schuss_loads_none_of_this():
    check = "import schuss, sys; print(*sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout.split()
    ours = [name for name in loaded if name.startswith(("schuss.compat.", "schuss.nn"))]
    assert ours == [f"schuss.compat.{name}" for name in ("cures", "methods", "paths")]


def test_the_summary_writer_takes_tensors(tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    from schuss.utils.tensorboard import SummaryWriter

    with SummaryWriter(log_dir=tmp_path) as writer:
        writer.add_histogram("weights", values=schuss.ones(3, requires_grad=True))
        writer.add_scalar("loss", schuss.tensor(0.5, requires_grad=True) * 3, 7)
    (file,) = tmp_path.iterdir()
    events, rest = [], file.read_bytes()
    while rest:  # each record is its length, a checksum, the event and a checksum
        length = int.from_bytes(rest[:8], "little")
        events.append(event_pb2.Event.FromString(rest[12 : 12 + length]))
        rest = rest[16 + length :]
    assert events[-2].summary.value[0].histo.sum == 3
    assert (events[-1].step, events[-1].summary.value[0].simple_value) == (7, 1.5)
