"""A small residual network on Fashion-MNIST."""

import fashion
from libraries import Recipe, compare


def resnet(lib, width=32):
    nn = lib.nn

    def convolution(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    class Block(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.body = nn.Sequential(*convolution(channels, channels), *convolution(channels, channels))

        def forward(self, x):
            return x + self.body(x)

    return nn.Sequential(
        *convolution(1, width),  # 28 x 28
        nn.MaxPool2d(2),
        Block(width),  # 14 x 14
        nn.MaxPool2d(2),
        *convolution(width, 2 * width),  # 7 x 7
        Block(2 * width),
        nn.AvgPool2d(3, stride=2),  # 3 x 3: the images are centred, so position is worth keeping
        nn.Flatten(),
        nn.Linear(2 * width * 9, 10),
    )


if __name__ == "__main__":
    args = fashion.parser(__doc__, epochs=4).parse_args()
    x, y = fashion.load(args.data, "train", args.images)
    score = fashion.accuracy_on(*fashion.load(args.data, "t10k", args.test_images))
    recipe = Recipe(args.epochs, batch_size=64, rate=4e-3, weight_decay=0.05, label_smoothing=0.1, flips=True)
    compare(resnet, x, y, recipe, score, args.torch)
