"""The boilerplate of PyTorch's scripts.

What cannot change a result is accepted. What would, and is not supported, raises when it is used and says
what to use instead. `paths` gives these modules PyTorch's import paths, such as `schuss.backends.cudnn`.
"""

import sys

from schuss.compat import methods, paths


def install() -> None:
    sys.meta_path.append(paths.Finder())  # last, so that a real module always wins
    methods.install()
