"""What is compared with what: one suite for each way of using schuss."""

from dataclasses import dataclass, field

from workloads import WORKLOADS, parse

TRAINERS = ["torch:eager", "torch:compile", "jax:jit", "jax:scan", "jax:unroll", "sklearn:fit"]
HEAVY = ["table", "digits", "wide", "resnet"]
RANDOM_ARCHITECTURES = 30

AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


@dataclass(frozen=True)
class Suite:
    title: str
    ours: str
    workloads: list[str]
    rivals: dict[str, list[str]]  # a heading for our lead over the best of each group of peers
    variables: dict[str, str] = field(default_factory=dict)  # of every process's environment
    options: dict[str, str] = field(default_factory=dict)  # for our runner


def suites(seed: int) -> dict[str, Suite]:
    eight, trainers = list(WORKLOADS), {"Lead": TRAINERS}
    mixed = [f"{peer}:bfloat16" for peer in ("torch:eager", "torch:compile", "jax:jit", "jax:scan")]
    drawn = [f"random/{seed}/{number}" for number in range(RANDOM_ARCHITECTURES)]
    return {
        "fit": Suite("fit", "schuss:fit", eight, trainers),
        "bfloat16": Suite(
            "fit in bfloat16",
            "schuss:fit:bfloat16",
            HEAVY,
            {"Over float32": TRAINERS, "Over bfloat16": mixed, "Over our float32": ["schuss:fit"]},
        ),
        "avx2": Suite("fit, all held to AVX2", "schuss:fit", eight, trainers, AVX2_ONLY, {"isa": "avx2"}),
        "random": Suite("fit on random architectures", "schuss:fit", drawn, trainers),
        "physics": Suite("A physics-informed loss", "schuss:fit", ["physics"], {"Lead": TRAINERS[2:5]}),
        "step": Suite("A compiled step in one's own loop", "schuss:step", eight[:2], {"Lead": ["jax:jit"]}),
        "row": Suite(
            "predict on one row",
            "schuss:predict",
            ["mlp:16,32,3:1:1000", "mlp:16,64,64,3:1:1000"],
            {"Over NumPy": ["numpy:predict"], "Over onnxruntime": ["onnxruntime:whole"]},
        ),
        "bulk": Suite(
            "predict on many rows",
            "schuss:predict",
            [at_once(name, 100_000) for name in ("tiny", "table", "digits")]
            + [at_once(name, 10_000) for name in ("lenet", "resnet")],
            {"Lead": [f"onnxruntime:{rows}" for rows in ("whole", 16, 128, 1024)]},
        ),
    }


def at_once(name: str, rows: int) -> str:
    workload = WORKLOADS[name]
    return f"{workload.kind}:{','.join(map(str, workload.dims))}:{rows}:1"


def suits(runner: str, name: str) -> bool:
    """Whether the runner can do the job at all, and has ever been near the best at it."""
    workload, (library, mode, *_) = parse(name), runner.split(":")
    if library in ("sklearn", "numpy"):
        return workload.kind == "mlp"
    if library == "jax" and workload.convolutional:
        return mode == "jit"  # XLA's convolutions are many times slower inside a loop
    return not (mode == "unroll" and "Attention" in repr(workload.design.layers))
