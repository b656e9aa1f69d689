"""A ResNet-18 pretrained on ImageNet, fine-tuned on a few Fashion-MNIST images and held against a fresh one.

The weights are timm/resnet18.a1_in1k, by Ross Wightman and others (Apache 2.0), from Hugging Face.
"""

from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.ndimage import zoom

import fashion
import schuss
from libraries import Recipe, compare, initial_weights, learners

TOLERANCE = 1e-4


def resnet18(lib, classes=1000):
    """Its attributes have the names of the published weights."""
    nn, relu = lib.nn, lib.nn.functional.relu

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride=1):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            self.bn1 = nn.BatchNorm2d(outputs)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
            self.bn2 = nn.BatchNorm2d(outputs)
            self.downsample = nn.Identity()
            if stride > 1:
                shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
                self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

        def forward(self, x):
            return relu(self.bn2(self.conv2(relu(self.bn1(self.conv1(x))))) + self.downsample(x))

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
            self.bn1 = nn.BatchNorm2d(64)
            self.pool = nn.MaxPool2d(3, stride=2, padding=1)
            self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
            self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
            self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
            self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))
            self.fc = nn.Linear(512, classes)

        def forward(self, x):
            x = self.pool(relu(self.bn1(self.conv1(x))))
            x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
            return self.fc(x.mean((2, 3)))

    return ResNet()


def enlarged(images, side):
    """In three colours, as the network expects."""
    return np.stack([zoom(image[0], side / 28, order=1) for image in images])[:, None].repeat(3, axis=1)


def check_logits(weights, images):
    ours, theirs = (learner.predict(images) for learner in learners(resnet18, weights, with_torch=True))
    difference = np.abs(ours - theirs).max()
    print(f"The pretrained logits differ from PyTorch's by at most {difference:.1e}.")
    if not difference <= TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")


def main():
    parser = fashion.parser(__doc__, epochs=5, images=1000)
    parser.add_argument("--side", type=int, default=64, help="pixels that the images are enlarged to")
    parser.set_defaults(test_images=2000)
    args = parser.parse_args()
    x, y = fashion.load(args.data, "train", args.images)
    x_test, y_test = fashion.load(args.data, "t10k", args.test_images)

    pretrained = schuss.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    if args.torch:
        check_logits(pretrained, enlarged(x_test[:4], 224))

    build = partial(resnet18, classes=10)
    fresh = initial_weights(build)
    body = {key: tensor for key, tensor in pretrained.items() if not key.startswith("fc.")}
    x, score = enlarged(x, args.side), fashion.accuracy_on(enlarged(x_test, args.side), y_test)
    recipe = Recipe(args.epochs, batch_size=40, rate=2e-3, flips=True)
    for title, weights in [("Fine-tuned, with a new head", {**fresh, **body}), ("From scratch", fresh)]:
        print(f"\n{title}:", flush=True)
        compare(build, x, y, recipe, score, args.torch, weights)


if __name__ == "__main__":
    main()
