import numpy as np
import pytest

import schuss


@pytest.fixture(autouse=True)
def seeded():
    schuss.manual_seed(0)


@pytest.fixture
def assert_close():
    """Holds two lists of tensors, from schuss or PyTorch, against each other."""

    def check(ours, theirs, tolerance=1e-9):
        for own, other in zip(ours, theirs, strict=True):
            own, other = own.detach().numpy(), other.detach().numpy()
            scale = max(np.abs(other).max(initial=0), 1)
            np.testing.assert_allclose(
                own, other, rtol=0, atol=tolerance * scale, equal_nan=False, strict=True
            )

    return check
