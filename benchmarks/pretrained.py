"""Times a fine-tuning step of a pretrained encoder: through `fit`, in eager PyTorch and compiled PyTorch.

    python benchmarks/pretrained.py [--model NAME] [--batch 16] [--length 64] [RUNNER ...]

Each runs in a process of its own, with empty caches. `native` is the same encoder, written with schuss.nn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import environment

RUNNERS = ("schuss", "native", "torch", "torch-compile")
STEPS = 4  # in an epoch


def native(config):
    from schuss import nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            width, heads, inner = config.hidden_size, config.num_attention_heads, config.intermediate_size
            sizes = config.vocab_size, config.max_position_embeddings, config.type_vocab_size
            self.words, self.places, self.kinds = (nn.Embedding(size, width) for size in sizes)
            self.start = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1))
            layer = nn.TransformerEncoderLayer(width, heads, inner, activation="gelu", batch_first=True)
            layer.dropout = nn.Identity()  # BERT has none within its perceptron
            self.layers = nn.TransformerEncoder(layer, config.num_hidden_layers)
            self.head = nn.Sequential(
                nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 2)
            )

        def forward(self, input_ids, attention_mask):
            x = self.words(input_ids) + self.places.weight[: input_ids.shape[1]] + self.kinds.weight[0]
            return [self.head(self.layers(self.start(x), src_key_padding_mask=attention_mask == 0)[:, 0])]

    return Encoder()


def child(args):
    import torch
    import transformers

    (runner,) = args.runners
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2).train()
    rows = STEPS * args.batch
    mask = torch.arange(args.length) < torch.randint(args.length // 2, args.length + 1, (rows, 1))
    x = {"input_ids": torch.randint(1000, (rows, args.length)), "attention_mask": mask.long()}
    y, library = torch.randint(2, (rows,)), torch
    if runner in ("schuss", "native"):
        import schuss

        model, library = (native(model.config), schuss) if runner == "native" else (model, torch)
    optimizer = library.optim.AdamW(model.parameters(), 5e-5, fused=True)
    entropy = library.nn.functional.cross_entropy

    def loss(output, y):
        return entropy(output[0], y)

    run = torch.compile(model) if runner == "torch-compile" else model

    def seconds(epochs):
        start = time.perf_counter()
        if runner in ("schuss", "native"):
            options = {"batch_size": args.batch, "epochs": epochs, "progress": False}
            schuss.fit(model, x, y, loss=loss, optimizer=optimizer, **options)
        else:
            for batch in torch.randperm(rows).repeat(epochs).split(args.batch):
                optimizer.zero_grad()
                loss(run(**{name: values[batch] for name, values in x.items()}), y[batch]).backward()
                optimizer.step()
        return time.perf_counter() - start

    first, short, long = seconds(1), seconds(1), seconds(1 + args.epochs)
    epoch = (long - short) / args.epochs
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    result = {"step_ms": round(epoch / STEPS * 1e3, 1), "start_s": round(first - epoch, 1)}
    print(json.dumps({"with": runner, **result, "peak_mb": peak_kb // 1024}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runners", nargs="*", default=RUNNERS)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    for name, default in ("batch", 16), ("length", 64), ("epochs", 6):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        child(args)
        return
    options = [f"--{name}={getattr(args, name)}" for name in ("model", "batch", "length", "epochs")]
    for runner in args.runners:
        with tempfile.TemporaryDirectory() as cache:
            variables = environment(
                SCHUSS_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache, TRANSFORMERS_VERBOSITY="error"
            )
            subprocess.run([sys.executable, __file__, "--child", *options, runner], env=variables, check=True)


if __name__ == "__main__":
    main()
