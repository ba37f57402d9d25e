import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_poison.deep.threats import NORMS, Threat, add_perturbation

ORDERS = {"linf": np.inf, "l2": 2, "l0": 0}
UNIT = np.float32([1, 2, 0.5, 4])
LOW, HIGH = np.float32([-9, 0, -1, -30]), np.float32([9, 5, 0, 20])


@jax.jit
def apply_threat(threat, vectors):
    def apply_methods(vector, key):
        return (
            threat.compute_norm(vector),
            threat.project(vector, LOW, HIGH),
            threat.maximise_linear_loss(vector, LOW, HIGH),
            threat.sample_boundary(key, (4,), LOW, HIGH),
        )

    return jax.vmap(apply_methods)(vectors, jax.random.split(jax.random.key(0), len(vectors)))


def make_vectors(first_row=None):
    rng = np.random.default_rng(0)
    vectors = np.float32(rng.normal(size=(200, 4)) * 10 ** rng.uniform(-25, 25, (200, 1)))
    vectors[0] = vectors[0] if first_row is None else first_row
    return vectors


@pytest.mark.parametrize("norm", NORMS)
def test_methods_agree_with_numpy_norms_at_any_magnitude(norm):
    def measure(vectors):
        return np.linalg.norm(np.float64(vectors) / UNIT, ORDERS[norm], axis=-1)

    vectors = make_vectors()
    results = apply_threat(Threat(norm=norm, budget=2, unit=UNIT), vectors)
    norms, projected, maximisers, samples = map(np.asarray, results)
    assert_allclose(norms, measure(vectors), rtol=1e-6)
    assert measure(projected).max() <= 2
    assert (projected >= LOW).all() and (projected <= HIGH).all()
    clipped = np.clip(vectors, LOW, HIGH)
    is_inside = measure(clipped) < 2.0001 if norm == "l0" else measure(clipped) < 1.999
    assert 0 < is_inside.mean() < 1
    assert_array_equal(projected[is_inside], clipped[is_inside])
    assert_allclose(measure(projected[~is_inside]), 2, rtol=1e-3)
    assert_allclose(measure(samples), 2, rtol=1e-6)

    if norm == "l0":
        candidates = np.array(list(itertools.product(*zip(LOW, np.zeros(4), HIGH, strict=True))))
        expected = (vectors @ candidates[measure(candidates) <= 2].T).max(-1)
    else:  # The support function of a ball is the dual norm.
        dual_order = 1 if norm == "linf" else 2
        expected = 2 * np.linalg.norm(np.float64(vectors) * UNIT, dual_order, axis=-1)
    assert_allclose((np.float64(vectors) * maximisers).sum(-1), expected, rtol=1e-5)


def test_l0_projection_keeps_the_largest_entries():
    threat = Threat(norm="l0", budget=2, unit=UNIT)
    assert_array_equal(apply_threat(threat, make_vectors([1, 3, -1, 2]))[1][0], [0, 3, -1, 0])


@pytest.mark.parametrize("norm", NORMS)
def test_nan_is_never_projected_away(norm):
    threat = Threat(norm=norm, budget=1, unit=UNIT)
    norms, projected, maximisers, _ = apply_threat(threat, make_vectors([1, 1, 0, np.nan]))
    assert np.isnan(norms[0]) and np.isnan(projected[0]).all() and np.isnan(maximisers[0]).any()


def test_rounding_of_the_sum_never_enlarges_a_perturbation():
    values = np.float32(10 ** np.random.default_rng(0).uniform(-1, 7, 1000))
    perturbations = np.float32(np.resize([0.04, -0.04], 1000))
    assert (abs(np.float64(values + perturbations) - values) > 0.06).any()
    totals = np.float64(jax.jit(add_perturbation)(values, perturbations))
    changes = abs(totals - values)
    assert (changes <= np.float32(0.04)).all()
    assert (changes > 0.04 - 2 * np.spacing(values)).all()
