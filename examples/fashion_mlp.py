"""A perceptron with two hidden layers on Fashion-MNIST."""

import fashion
from libraries import Recipe, compare


def mlp(lib):
    nn = lib.nn
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


if __name__ == "__main__":
    args = fashion.parser(__doc__, epochs=10).parse_args()
    x, y = fashion.load(args.data, "train", args.images)
    score = fashion.accuracy_on(*fashion.load(args.data, "t10k", args.test_images))
    compare(mlp, x, y, Recipe(args.epochs, batch_size=128, rate=2e-3), score, args.torch)
