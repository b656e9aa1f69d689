import numpy as np
import pytest
import torch
from PIL import Image

import schuss
from schuss import transforms

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
PICTURE, PLANES = Image.fromarray(PIXELS), PIXELS.transpose(2, 0, 1) / np.float32(255)


def test_a_picture_becomes_a_normalised_tensor():
    mean, std = np.float32([[0.1, 0.2, 0.3], [1, 2, 4]])
    steps = [transforms.ToTensor(), transforms.Normalize(mean.tolist(), std), transforms.Lambda(schuss.neg)]
    expected = (mean[:, None, None] - PLANES) / std[:, None, None]
    np.testing.assert_array_equal(transforms.Compose(steps)(PICTURE).numpy(), expected, strict=True)
    assert transforms.ToTensor()(PICTURE.convert("L")).shape == (1, 9, 14)
    assert np.abs(np.int32(transforms.ToPILImage()(schuss.tensor(PLANES))) - PIXELS).max() <= 1
    with pytest.raises(ValueError, match="do not fit"):
        steps[1](schuss.ones(1, 2, 2))


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (transforms.Resize(4), (3, 4, 6)),
        (transforms.Resize((12, 5)), (3, 12, 5)),
        (transforms.CenterCrop(4), (3, 4, 4)),
        (transforms.CenterCrop((12, 7)), (3, 12, 7)),
        (transforms.Grayscale(3), (3, 9, 14)),
    ],
)
def test_pillow_and_tensor_code_agree(transform, shape):
    batch = transform(schuss.tensor(PLANES[None]))
    assert batch.shape == (1, *shape)
    np.testing.assert_allclose(
        batch[0].numpy(), transforms.ToTensor()(transform(PICTURE)).numpy(), atol=0.006
    )


def test_a_crop_is_centred():
    assert np.array_equal(transforms.CenterCrop((5, 4))(PICTURE), PIXELS[2:7, 5:9])


@pytest.mark.parametrize("form", ["picture", "colour tensor", "tensor of four channels"])
def test_all_channels_of_one_picture_share_a_draw(form):
    schuss.manual_seed(0)
    pixels = np.dstack([PIXELS, PIXELS[..., :1]]) if "four" in form else PIXELS
    random, convert = (
        [transforms.RandomCrop((9, 14), 1), transforms.RandomHorizontalFlip()],
        transforms.ToTensor(),
    )
    transform = transforms.Compose(
        {"picture": [*random, convert], "colour tensor": random}.get(form, [convert, *random])
    )
    given = convert(pixels) if form == "colour tensor" else Image.fromarray(pixels)
    padded = np.pad(convert(pixels).numpy(), [(0, 0), (1, 1), (1, 1)])
    crops = [padded[:, top : top + 9, left : left + 14] for top in range(3) for left in range(3)]
    possible = {each.tobytes() for crop in crops for each in (crop, crop[..., ::-1])}
    assert {transform(given).numpy().tobytes() for _ in range(150)} == possible


def test_a_loader_takes_pytorchs_tensors():
    (images, labels), *_ = schuss.utils.data.DataLoader([(torch.tensor(PLANES), 7)] * 2, 2)
    assert np.array_equal(images.numpy(), [PLANES] * 2) and labels.tolist() == [7, 7]
