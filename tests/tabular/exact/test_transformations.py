"""Every exported kernel under `jit`, `vmap` and reverse-mode differentiation."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxrl_poison import tabular
from jaxrl_poison.tabular import exact

MDP, TARGET = tabular.reservoir(), np.array([0, 1, 0])
DELTA, LOGITS, FEATURES, WEIGHTS = np.random.default_rng(0).normal(size=(4, *MDP.shape))
INTEGER_KERNELS = {"greedy_policy", "in_region", "optimal_policy", "recurrence"}
STEP = 1e-5


def evaluate_kernels(parameters):
    """Reduces each kernel's result to a scalar. `parameters` `[4]` vary all real-valued inputs."""
    delta = (1 + parameters[0]) * DELTA
    mdp = MDP.replace(discount=0.8 + parameters[1]).falsified(delta)
    policy = jax.nn.softmax((1 + parameters[2]) * LOGITS)
    features = FEATURES + parameters[3] * WEIGHTS
    q, distribution = exact.optimal_q(mdp), exact.stationary_distribution(mdp, policy)
    values = exact.policy_values(mdp, policy)
    td_checks = exact.check_td_bounds(mdp, delta, policy, features, 0.5)
    results = {
        "action_gaps": exact.action_gaps(mdp, q),
        "best_values": exact.best_values(mdp, q),
        "check_q_bound": exact.check_q_bound(mdp, delta)[:2],
        "check_td_bounds": [check[:2] for check in td_checks],
        "compute_horizon": exact.compute_horizon(mdp),
        "condition_matrix": exact.condition_matrix(mdp, TARGET),
        "condition_slack": exact.condition_slack(mdp, TARGET)[np.arange(3), 1 - TARGET],
        "contraction_radius": [exact.contraction_radius(mdp, target) for target in (None, TARGET)],
        "greedy_policy": exact.greedy_policy(mdp, q),
        "in_region": exact.in_region(mdp, q, TARGET),
        "nearest_in_region": exact.nearest_in_region(mdp, q, TARGET, 0.1),
        "optimal_policy": exact.optimal_policy(mdp),
        "optimal_q": q,
        "policy_q": exact.policy_q(mdp, policy),
        "policy_transitions": exact.policy_transitions(mdp, policy),
        "policy_values": values,
        "projection": exact.projection(features, distribution, values),
        "q_derivative": exact.q_derivative(mdp, exact.greedy_policy(mdp, q), delta),
        "recurrence": exact.recurrence(mdp, policy),
        "region_distance": exact.region_distance(mdp, q, TARGET),
        "regret": exact.regret(mdp, policy),
        "stationary_distribution": distribution,
        "td_gain": exact.td_gain(mdp, policy, features, 0.5).gain,
        "td_limit": exact.td_limit(mdp, policy, features, 0.5).weights,
        "weighted_norm": exact.weighted_norm(distribution, values),
    }
    return {name: reduce_to_scalar(result) for name, result in results.items()}


def reduce_to_scalar(tree):
    """Sums with unequal weights, so that the sum of a distribution is not constant."""
    entries = jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])
    return entries @ jnp.cos(jnp.arange(len(entries)))


def test_kernels_work_under_jit_vmap_and_grad(float64):
    # Nine points are enough for the batched linear solver, and give central differences.
    points = STEP * np.vstack([np.zeros(4), np.eye(4), -np.eye(4)])
    differentiate = jax.jacrev(lambda point: (evaluate_kernels(point),) * 2, has_aux=True)
    gradients, outputs = jax.jit(jax.vmap(differentiate))(points)
    expected = jax.jit(evaluate_kernels)(points[0])

    kernels = {name for name in exact.__all__ if not inspect.isclass(getattr(exact, name))}
    assert set(outputs) == kernels
    for name in kernels:
        values = np.asarray(outputs[name])
        assert_allclose(values[0], expected[name], rtol=1e-10, equal_nan=False, err_msg=name)
        differences = (values[1:5] - values[5:]) / (2 * STEP)
        assert differences.any() == (name not in INTEGER_KERNELS), name
        assert_allclose(gradients[name][0], differences, rtol=1e-6, atol=1e-8, err_msg=name)
    solutions = [
        tabular.solve(MDP.replace(discount=0.8 + point[1]).falsified((1 + point[0]) * DELTA))
        for point in points
    ]
    assert_allclose(outputs["optimal_q"], [reduce_to_scalar(solution.q) for solution in solutions])
