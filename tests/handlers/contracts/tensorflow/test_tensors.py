import numpy as np
import pytest
from rehost.handlers.contracts.tensorflow import tensors


@pytest.mark.parametrize("digits", [6, 9])
def test_floats_are_rounded_as_formatting_rounds_them(digits):
    chance = np.random.default_rng(0)
    powers = np.float32(10) ** np.arange(-12, 12, dtype=np.float32)
    values = np.concatenate(
        [
            chance.integers(0, 2**32, 20_000, np.uint32).view(np.float32),
            chance.normal(size=20_000).astype(np.float32),
            np.arange(2**14, dtype=np.float32) / 128,  # Many of these are exact ties.
            *(np.nextafter(powers, np.float32(towards)) for towards in (0, np.inf)),
            powers,
            np.float32([-0.0, np.inf]),
        ]
    )
    values = values[~np.isnan(values)]
    expected = np.array([float(f"{each:.{digits}g}") for each in values.tolist()])
    assert tensors._rounded(values, digits).tobytes() == expected.tobytes()
