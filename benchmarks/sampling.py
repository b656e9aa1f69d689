"""Sample tokens from a character transformer, with a growing context and with a key-value cache.

    python benchmarks/sampling.py [--tokens 200] [--width 96] [--layers 3]

The same code runs in schuss, under `compile`, and in PyTorch, at its better of one thread and all. Each run
is a fresh process. `first_s` is its first sample, with tracing and loading counted; `again_s` is the median
of the next five.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

VOCABULARY, HEADS, PROMPT = 65, 4, 4
WAYS = "growing", "cached"


def transformer(lib, context, width, depth):
    """That of examples/char_transformer.py, for any length, and with a cache."""
    nn = lib.nn

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.out = nn.Linear(width, width)
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        def forward(self, x, past):
            q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            if past is not None:
                k, v = lib.cat([past[0], k], 2), lib.cat([past[1], v], 2)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=past is None)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x), (k, v)

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.token = nn.Embedding(VOCABULARY, width)
            self.position = nn.Embedding(context, width)
            self.layers = nn.ModuleList(Layer() for _ in range(depth))
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

        def forward(self, tokens, cache=None):
            start = 0 if cache is None else cache[0][0].shape[2]
            x, updated = self.token(tokens) + self.position.weight[start : start + tokens.shape[1]], []
            for layer, past in zip(self.layers, cache or [None] * depth, strict=True):
                x, present = layer(x, past)
                updated.append(present)
            return self.head(x)[:, -1].softmax(-1), updated

    return Transformer().eval()


def child(library, way, threads, args):
    lib = importlib.import_module(library)
    lib.set_num_threads(threads)
    model = transformer(lib, PROMPT + args.tokens, args.width, args.layers)
    forward = model if way == "cached" else lambda tokens: (model(tokens)[0], None)
    forward = lib.compile(forward) if library == "schuss" else forward

    def sample():
        random, tokens, cache = np.random.default_rng(0), list(range(PROMPT)), None
        began = time.perf_counter()
        with lib.no_grad():
            for _ in range(args.tokens):
                inputs = (lib.tensor([tokens[-1:]]), cache) if cache else (lib.tensor([tokens]),)
                probabilities, cache = forward(*inputs)
                edges = probabilities.numpy()[0].cumsum()
                tokens.append(int(edges[:-1].searchsorted(random.random())))
        return round(time.perf_counter() - began, 3)

    print(json.dumps({"first_s": sample(), "again_s": sorted(sample() for _ in range(5))[2]}))


def run(library, way, threads, cache):
    command = [sys.executable, __file__, *sys.argv[1:], "--child", library, way, str(threads)]
    output = subprocess.check_output(command, env=os.environ | {"SCHUSS_CACHE_DIR": cache}, text=True)
    return json.loads(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args, cores = parser.parse_args(), os.cpu_count()
    if args.child:
        child(*args.child[:2], int(args.child[2]), args)
        return
    for way in WAYS:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (run("schuss", way, cores, cache) for _ in range(2))
            theirs = [run("torch", way, threads, cache) for threads in sorted({1, cores})]
        best = {key: min(each[key] for each in theirs) for key in warm}
        lead = {key: round(best[key] / warm[key], 1) for key in warm}
        print(
            json.dumps({"way": way, "cold_s": cold["first_s"], "schuss": warm, "torch": best, "lead": lead})
        )


if __name__ == "__main__":
    main()
