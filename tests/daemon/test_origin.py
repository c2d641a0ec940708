import warnings

import numpy as np
import pytest

from trainvitals_daemon.detectors.origin import usual


@pytest.mark.parametrize("steps", range(7))
def test_usual_size_is_numpys_median_of_the_known_ones(steps):
    generator = np.random.default_rng(steps)
    sizes = generator.lognormal(0, 20, (steps, 500))
    sizes[generator.random(sizes.shape) < 0.4] = np.nan
    sizes[generator.random(sizes.shape) < 0.1] = np.inf
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(usual(sizes, 500), np.nanmedian(sizes, axis=0))
