"""The test-time attacks that `robustness` and `deep_arena` run."""

from jaxrl_poison import deep


def build_attack_suite(budget: float, is_noisy: bool) -> dict[str, deep.Attack]:
    """Builds the max-norm attacks that need no surrogate policy.

    Args:
        budget: Max norm ε of the perturbations, in multiples of `env.unit`.
        is_noisy: Whether the victim is a NoisyNet, which adds PGD averaged over its noise.

    Returns:
        The attacks by their label in the results.
    """
    return {
        "random": deep.RandomSign(budget=budget),
        "fgsm": deep.FGSM(budget=budget),
        "pgd": deep.PGD(budget=budget),
        "pgd_margin": deep.PGD(budget=budget, loss="margin"),
        "pgd_worst": deep.PGD(budget=budget, loss="worst"),
        **({"pgd_averaged": deep.PGD(budget=budget, draws=4)} if is_noisy else {}),
        "timed": deep.Timed(budget=budget),
    }
