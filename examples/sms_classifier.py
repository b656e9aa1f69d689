"""A bidirectional LSTM that tells spam from other text messages, whose lengths differ from batch to batch.

The data is the SMS Spam Collection of Tiago Almeida and José María Gómez Hidalgo (CC BY 4.0).
"""

import csv
import re
import time
import zipfile
from collections import Counter
from pathlib import Path
from urllib.request import urlretrieve

import numpy as np

import libraries
import schuss

HOME = "https://archive.ics.uci.edu/static/public/228/sms+spam+collection.zip"
BATCH, RATE = 32, 3e-3
UNKNOWN = 0  # stands for a word that training has seen less than twice


def classifier(lib, vocabulary, width):
    nn = lib.nn

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(vocabulary, width)
            self.lstm = nn.LSTM(width, width, bidirectional=True)
            self.head = nn.Linear(2 * width, 2)

        def forward(self, words, lengths):  # (longest, batch) and (batch,)
            packed = nn.utils.rnn.pack_padded_sequence(self.embedding(words), lengths, enforce_sorted=False)
            _, (last, _) = self.lstm(packed)
            return self.head(lib.cat([last[0], last[1]], 1))

    return Classifier()


def read(path):
    """Pairs of a label and a text."""
    if zipfile.is_zipfile(path):
        lines = zipfile.Path(path, "SMSSpamCollection").read_text("utf-8").splitlines()
        return [line.split("\t", 1) for line in lines]
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["label"], row["text"]) for row in csv.DictReader(file)]


def batches(lib, messages, labels, order):
    """Each is padded to its own longest message."""
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        lengths = np.array([len(messages[row]) for row in rows])
        words = np.zeros((len(rows), lengths.max()), np.int64)
        words[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate([messages[row] for row in rows])
        yield tuple(map(lib.from_numpy, (words.T.copy(), lengths, labels[rows])))


def train(lib, model, data, orders):
    options = {} if lib is schuss else {"fused": True}
    optimizer = lib.optim.Adam(model.parameters(), RATE, **options)

    def step(words, lengths, labels):
        optimizer.zero_grad()
        lib.nn.functional.cross_entropy(model(words, lengths), labels).backward()
        optimizer.step()

    run = schuss.compile(step) if lib is schuss else step  # the one line that differs
    for order in orders:
        for batch in batches(lib, *data, order):
            run(*batch)


def accuracy(lib, model, data, rows):
    with lib.no_grad():
        right = sum((model(*x).argmax(1) == y).sum().item() for *x, y in batches(lib, *data, rows))
    return right / len(rows)


def main():
    parser = libraries.parser(__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="its zip file, or a CSV of `label` and `text`")
    parser.add_argument("--epochs", type=int, default=10, help="passes over the training messages")
    parser.add_argument("--width", type=int, default=64, help="of the embedding and the state")
    args = parser.parse_args()

    names, texts = zip(*read(args.data or urlretrieve(HOME)[0]), strict=True)
    tokens = [re.findall(r"\w+|\S", text.lower()) or [""] for text in texts]
    random = np.random.default_rng(0)
    testing, training = np.split(random.permutation(len(texts)), [len(texts) // 5])
    counts = Counter(word for row in training for word in tokens[row])
    codes = {word: code for code, word in enumerate((word for word in counts if counts[word] > 1), 1)}
    data = (
        [[codes.get(word, UNKNOWN) for word in words] for words in tokens],
        np.int64(np.array(names) == "spam"),
    )
    orders = [random.permutation(training) for _ in range(args.epochs)]

    def build(lib):
        return classifier(lib, len(codes) + 1, args.width)

    seconds = []
    for learner in libraries.learners(build, libraries.initial_weights(build), args.torch):
        lib, start = getattr(learner, "torch", schuss), time.perf_counter()
        train(lib, learner.model, data, orders)
        seconds.append(time.perf_counter() - start)
        score = accuracy(lib, learner.model, data, testing)
        print(f"{learner.name:8} {seconds[-1]:6.1f} s   test accuracy {score:.2%}", flush=True)
    if args.torch:
        print(f"PyTorch took {seconds[1] / seconds[0]:.2f} times as long. schuss's time includes compiling.")


if __name__ == "__main__":
    main()
