import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxrl_poison.deep.buffers.codecs import BinaryCodec, ObservationPair

SHAPE = (3, 7)  # 21 entries do not fill the last byte.
CODEC = BinaryCodec(SHAPE)
RNG = np.random.default_rng(0)
CLEAN = np.float32(RNG.random((40, *SHAPE)) < np.linspace(0, 1, 40)[:, None, None])


@jax.jit
def encode_and_decode(clean, perturbed):
    rows = CODEC.encode(ObservationPair(clean, perturbed))
    return [CODEC.decode(lambda name, _: rows[name], perturbed=flag) for flag in (False, True)]


@pytest.mark.parametrize("one", [1, 0.3])
@pytest.mark.parametrize("max_budget", [0, 1e-7, 0.03, 2])
def test_binary_codec_restores_every_bit_of_a_sign_perturbation(one, max_budget):
    clean, budgets = np.float32(one) * CLEAN, np.float32(RNG.uniform(0, max_budget, (40, 1, 1)))
    signs = np.float32(RNG.integers(-1, 2, CLEAN.shape))
    perturbed = np.clip(clean + signs * budgets, 0, np.float32(one))
    assert_array_equal(encode_and_decode(clean, perturbed), [clean, perturbed])


@pytest.mark.parametrize("value", [0.01, -0.03, np.nan])
def test_binary_codec_turns_an_observation_that_it_cannot_store_into_nan(value):
    perturbed = np.clip(CLEAN + np.float32(0.03), 0, 1)
    perturbed[0, 0, 0] = value
    _, decoded = encode_and_decode(CLEAN, perturbed)
    assert np.isnan(decoded[0]).all()
    assert_array_equal(decoded[1:], perturbed[1:])
