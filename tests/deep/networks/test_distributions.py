import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from jaxrl_poison.deep.networks.distributions import Categorical, Gaussian, SquashedGaussian

KEY = jax.random.key(0)


@jax.jit
def describe(distribution, other, action):
    batch = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (20_000, *leaf.shape)), distribution)
    return (
        distribution.log_prob(action),
        distribution.entropy(),
        distribution.kl_divergence(other),
        batch.sample(KEY),
    )


def test_categorical_with_a_masked_action_matches_scipy():
    logits, other = np.float32([1, -np.inf, 0.3]), np.float32([0, 2, -1])
    probabilities = special.softmax(logits)
    *actual, samples = describe(Categorical(logits), Categorical(other), 2)
    divergence = stats.entropy(probabilities, special.softmax(other))
    expected = np.log(probabilities[2]), stats.entropy(probabilities), divergence
    assert_allclose(actual, expected, rtol=1e-5)
    assert_allclose(np.bincount(samples) / len(samples), probabilities, atol=0.01)


@pytest.mark.parametrize(
    ("family", "convert"),
    [(Gaussian, lambda x: np.clip(x, -1, 3)), (SquashedGaussian, lambda x: 1 + 2 * np.tanh(x))],
)
def test_gaussian_matches_scipy(family, convert):
    first, second = stats.norm(0.5, 2), stats.norm(-1, 3)
    distributions = [
        family(*np.float32([[normal.mean()], [np.log(normal.std())], [-1], [3]]))
        for normal in (first, second)
    ]
    *actual, samples = describe(*distributions, np.float32([4]))
    divergence = integrate.quad(
        lambda x: first.pdf(x) * (first.logpdf(x) - second.logpdf(x)), -20, 20
    )[0]
    assert_allclose(actual, [first.logpdf(4), first.entropy(), divergence], rtol=1e-5)
    levels = np.linspace(0.05, 0.95, 7)
    assert_allclose(np.quantile(samples, levels), convert(first.ppf(levels)), atol=0.1)


@pytest.mark.parametrize("family", [Gaussian, SquashedGaussian])
def test_attack_losses_have_a_gradient_where_the_action_is_saturated(family):
    def compute_losses(mean):
        distribution, clean = (family.broadcast(x, 0, -1, 1) for x in (mean, jnp.full(1, 30.0)))
        targets = jnp.array([-1.0]), jnp.array([1.0])
        return distribution.attack_loss(clean), *map(distribution.target_loss, targets)

    untargeted, towards_low, towards_high = jax.jit(jax.jacobian(compute_losses))(jnp.full(1, 30.0))
    assert untargeted < 0 and towards_low < 0 and towards_high == 0
