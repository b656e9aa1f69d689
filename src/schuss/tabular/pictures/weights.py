"""The pretrained network's weights: timm's, by Ross Wightman, under the Apache 2.0 licence."""

import sys
from pathlib import Path

from schuss import files
from schuss.files.atomic import StrPath
from schuss.tabular.pictures.network import MobileNet
from schuss.tabular.table import TableError

REPOSITORY, FILE = "timm/mobilenetv3_large_100.ra_in1k", "model.safetensors"
_SOURCE = f"{FILE} from https://huggingface.co/{REPOSITORY}"


def pretrained(place: StrPath | None) -> MobileNet:
    """From a folder or a file, or else from Hugging Face."""
    file = _downloaded() if place is None else Path(place)
    file = file / FILE if file.is_dir() else file
    if not file.is_file():
        raise TableError(f"There is no file {file} with the weights for pictures. It should be {_SOURCE}.")
    try:
        return MobileNet.holding(files.load(file))
    except ValueError as error:
        raise TableError(
            f"{file} does not hold the weights for pictures: {error}. It should be {_SOURCE}."
        ) from None


def _downloaded() -> Path:
    """Once it is in the hub's cache, nothing is asked of the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(REPOSITORY, FILE), str):
        return Path(cached)
    print(f"Pictures need a pretrained network. Downloading {_SOURCE} (22 MB, once).", file=sys.stderr)
    try:
        return Path(hf_hub_download(REPOSITORY, FILE))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise TableError(
            f"The download failed ({type(error).__name__}). Put {_SOURCE} into a folder, and name that with "
            "--picture-weights, or picture_weights= in Python."
        ) from error
