import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from support.reference_networks import BREAKOUT_OBSERVATIONS as OBSERVATIONS
from support.reference_networks import compute_perturbations, make_convolutional_policy

from jaxrl_poison import deep
from jaxrl_poison.deep.buffers.replay import Batch
from jaxrl_poison.deep.networks.q_network import Bounds


def test_round_removes_only_perturbations_below_one_half():
    policy = make_convolutional_policy().replace(defence=deep.Round())
    clean_actions = policy.act(OBSERVATIONS)
    for attack, is_removed in (
        (deep.FGSM(budget=0.4), True),
        (deep.FGSM(budget=0.6), False),
        (deep.BitFlip(budget=3), False),
    ):
        perturbations = compute_perturbations(attack, policy, OBSERVATIONS)
        assert perturbations.any()
        assert (policy.act(OBSERVATIONS + perturbations) == clean_actions).all() == is_removed
    assert set(np.unique(OBSERVATIONS + perturbations)) == {0, 1}
    assert (perturbations != 0).sum((1, 2, 3)).max() == 3
    assert policy.certified(OBSERVATIONS, 0.4).all()


def test_regulariser_losses_match_worked_examples():
    q, radii = jnp.array([[3.0, 1.0, 4.0]]), []

    def compute_bounds(radius):
        radii.append(float(radius))
        return Bounds(q - 1, q + 1, q[:, None, :] - q[:, :, None] + 1.5)

    batch = Batch(None, jnp.array([0]), *[None] * 4)
    # Only action 1 is worse than the stored one: its gap is 2, and its overlap 2 - 2 + 2 / 2.
    radial_loss = deep.Radial(budget=0.2).loss(10.0, q, compute_bounds, batch, 0.375)
    assert_allclose(radial_loss, 0.8 * 10 + 0.2 * 2)
    sa_dqn_loss = deep.SADQN(budget=0.2).loss(10.0, q, compute_bounds, batch, 0.9)
    assert_allclose(sa_dqn_loss, 10 + 0.1 * 0.5)
    assert_allclose(radii, [0.1, 0.2])
