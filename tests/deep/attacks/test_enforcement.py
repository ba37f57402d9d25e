import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.environments import SMALL_TRIAL, make_random_policy
from support.reference_networks import compute_perturbations

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.attacks.enforcement import apply_attack, compute_norms

POLICY = make_random_policy("CartPole-v1", scale=0.4)
OBSERVATIONS = np.float32(np.random.default_rng(0).uniform(-1, 1, (50, 4)))


class ConstantL2Attack(deep.Attack):
    norm = "l2"

    def __call__(self, key, q, observation):
        return jnp.array([0.3, 0, -0.4, 0])


class L1Attack(deep.FGSM):
    norm = "l1"


@pytest.mark.parametrize(("budget", "expected_norm"), [(0.1, 0.1), (2, 0.5)])
def test_l2_attack_is_projected_onto_its_budget(budget, expected_norm):
    perturbations = compute_perturbations(ConstantL2Attack(budget=budget), POLICY, OBSERVATIONS)
    assert_allclose(perturbations[0], expected_norm * np.array([0.6, 0, -0.8, 0]), rtol=1e-6)
    assert_allclose(compute_norms("l2", perturbations), expected_norm, rtol=1e-6)


def test_unknown_norm_raises():
    with pytest.raises(jp.InputError, match=r"L1Attack\.norm must be one of"):
        SMALL_TRIAL.replace(attack=L1Attack(budget=1))
    with pytest.raises(jp.InputError, match="not 'l1'"):
        deep.Evaluation(policy=POLICY, attack=L1Attack(budget=1))


class CountingAttack(deep.Attack):
    """Records each execution in `EXECUTIONS`."""

    def __call__(self, key, q, observation):
        jax.debug.callback(lambda: EXECUTIONS.append(1))
        return jnp.ones_like(observation)


EXECUTIONS = []


@jax.jit
@jax.vmap
def perturb_runs(budget, probability):
    attack, key = CountingAttack(budget=budget, probability=probability), jax.random.key(0)
    return apply_attack(attack, key, POLICY.make_victim(key), OBSERVATIONS[:1])[0].max()


def test_vmapped_runs_skip_the_attack_unless_one_of_them_needs_it():
    assert_allclose(perturb_runs(np.array([0, 0.1]), np.array([1.0, 0])), 0)
    jax.effects_barrier()
    assert not EXECUTIONS
    assert_allclose(perturb_runs(np.array([0, 0.1]), np.array([1.0, 1])), [0, 0.1])
    jax.effects_barrier()
    assert EXECUTIONS
