import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxrl_poison.deep.agents.moments import Moments


def test_merged_moments_equal_those_of_all_selected_samples():
    rng = np.random.default_rng(0)
    samples = rng.normal(1000 + np.arange(4)[:, None, None], [1, 0.1, 10], (4, 20, 3))
    masks = rng.random((4, 20)) < np.array([0, 0.5, 0, 0.9])[:, None]
    moments = Moments.init((3,))
    for batch, mask in zip(samples, masks, strict=True):
        moments = jax.jit(Moments.add_samples)(moments, batch, mask)
    assert moments.sample_count == masks.sum()
    assert_allclose(moments.mean, samples[masks].mean(0), rtol=1e-6)
    assert_allclose(moments.variance, samples[masks].var(0), rtol=1e-3)
