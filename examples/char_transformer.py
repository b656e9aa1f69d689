"""A character transformer on any text file. Both libraries get the same weights and the same batches."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import log_softmax, softmax

import libraries
from libraries import Recipe, compare

BATCH, HEADS = 16, 4
VALIDATION_WINDOWS = 2000  # at most


def transformer(lib, vocabulary, context, width, depth):
    nn = lib.nn

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.out = nn.Linear(width, width)
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        def forward(self, x):  # (batch, context, width)
            q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.token = nn.Embedding(vocabulary, width)
            self.position = nn.Embedding(context, width)
            self.layers = nn.Sequential(*(Layer() for _ in range(depth)))
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

        def forward(self, tokens):  # (batch, context)
            return self.head(self.layers(self.token(tokens) + self.position.weight))

    return Transformer()


def validation_loss(windows, learner):
    log_probabilities = log_softmax(learner.predict(windows[:, :-1].copy()), axis=-1)
    return f"validation loss {-np.take_along_axis(log_probabilities, windows[:, 1:, None], -1).mean():.4f}"


def sample(learner, prompt, length, random, temperature=0.8):
    tokens = list(prompt)
    for _ in range(length):
        logits = learner.predict(np.array([tokens[-len(prompt) :]]))[0, -1].astype(np.float64)
        tokens.append(random.choice(len(logits), p=softmax(logits / temperature)))
    return tokens[len(prompt) :]


def main():
    parser = libraries.parser(__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file; its last tenth is kept for validation")
    parser.add_argument("--steps", type=int, default=2000, help=f"batches of {BATCH} windows")
    parser.add_argument("--context", type=int, default=64, help="characters in a window")
    parser.add_argument("--width", type=int, default=96, help=f"a multiple of the {HEADS} heads")
    parser.add_argument("--layers", type=int, default=3, help="of attention")
    parser.add_argument("--sample", type=int, default=500, help="characters to write at the end")
    args = parser.parse_args()

    alphabet, tokens = np.unique(list(args.text.read_text("utf-8", "replace")), return_inverse=True)
    cut, span = len(tokens) * 9 // 10, args.context + 1
    if len(tokens) - cut < span:
        parser.error(f"{args.text} is too short: it needs {10 * span} characters for this --context")
    random = np.random.default_rng(0)
    training = sliding_window_view(tokens[:cut], span)[
        random.integers(cut - args.context, size=args.steps * BATCH)
    ]
    validation = sliding_window_view(tokens[cut:], span)[:: args.context][:VALIDATION_WINDOWS]

    learner = compare(
        lambda lib: transformer(lib, len(alphabet), args.context, args.width, args.layers),
        training[:, :-1].copy(),
        training[:, 1:].copy(),
        Recipe(epochs=1, batch_size=BATCH, rate=5e-3, shuffle=False),
        partial(validation_loss, validation),
        args.torch,
    )
    written = alphabet[sample(learner, validation[0, :-1], args.sample, random)]
    print("\n" + "".join(char if char.isprintable() or char in "\n\t" else "?" for char in written))


if __name__ == "__main__":
    main()
