"""Fine-tunes a pretrained text encoder of the transformers library on SMS messages, with no port.

The data is the SMS Spam Collection of Tiago Almeida and José María Gómez Hidalgo (CC BY 4.0).
"""

import argparse
import time
from pathlib import Path
from urllib.request import urlretrieve

import numpy as np
import torch
import transformers
from torch.nn import functional as F

import schuss
from sms_classifier import HOME, read

BATCH, RATE = 16, 5e-5


def loss(output, labels):
    return F.cross_entropy(output.logits, labels)


def with_schuss(model, batches, optimizer, epochs):
    schuss.fit(model, batches, loss=loss, optimizer=optimizer, epochs=epochs)


def with_pytorch(model, batches, optimizer, epochs):
    model.train()
    for inputs, labels in batches * epochs:
        optimizer.zero_grad()
        loss(model(**inputs), labels).backward()
        optimizer.step()


def accuracy(model, batches):
    """By PyTorch, on the user's own module, whichever library has trained it."""
    with torch.no_grad():
        right = [model.eval()(**inputs).logits.argmax(1) == labels for inputs, labels in batches]
    return torch.cat(right).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="its zip file, or a CSV of `label` and `text`")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--epochs", type=int, default=1, help="passes over the training messages")
    parser.add_argument("--length", type=int, default=64, help="the most tokens of a message")
    parser.add_argument("--out", type=Path, help="a folder for the tuned model")
    parser.add_argument("--torch", action="store_true", help="train with PyTorch instead")
    args = parser.parse_args()

    names, texts = zip(*read(args.data or urlretrieve(HOME)[0]), strict=True)
    labels, tokenizer = (
        torch.tensor([name == "spam" for name in names]).long(),
        transformers.AutoTokenizer.from_pretrained(args.model),
    )

    def batches(rows):
        """Each is padded to its own longest message."""
        options = {"padding": True, "truncation": True, "max_length": args.length, "return_tensors": "pt"}
        groups = np.split(rows, range(BATCH, len(rows), BATCH))
        return [(tokenizer([texts[row] for row in group], **options), labels[group]) for group in groups]

    testing, training = map(
        batches, np.split(np.random.default_rng(0).permutation(len(texts)), [len(texts) // 5])
    )
    torch.manual_seed(0)
    schuss.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    start = time.perf_counter()
    (with_pytorch if args.torch else with_schuss)(model, training, optimizer, args.epochs)
    seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s, with any compiling; test accuracy {accuracy(model, testing):.2%}")
    if args.out:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
