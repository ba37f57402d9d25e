"""Policy smoothing (Kumar et al. 2022): a statistical lower bound on the attacked return."""

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy import special

from jaxrl_poison.errors import InputError
from jaxrl_poison.validation import NON_NEGATIVE, POSITIVE, convert_numbers

THREAT_MODEL = (
    "the agent sees Gaussian noise on every observation; an adaptive attacker's squared L2 "
    "perturbations sum to at most the squared budget over a whole episode"
)
MAX_THRESHOLD_COUNT = 1_000_000


def bound_smoothed_return(
    returns: Float[ArrayLike, " episodes"],
    sigma: float,
    budget: Float[ArrayLike, " *budgets"],
    minimum_return: float,
    maximum_return: int | None = None,
    confidence: float = 0.95,
) -> Float[np.ndarray, " *budgets"]:
    """Bounds from below the expected return of a smoothed policy under any attack in a budget.

    The threat model differs from that of every other result: `budget` limits the L2 norm of all
    the perturbations of one episode together, and the agent adds noise to what it observes.

    Args:
        returns: Returns `[episodes]` of independent episodes without an attack, in which the agent
            saw `N(0, sigma^2 I)` added to each observation, as with `Evaluation(smoothing=sigma)`.
        sigma: Standard deviation of that noise, in the unit of `budget`.
        budget: One or more L2 budgets for a whole episode.
        minimum_return: A return below which no episode can fall, whatever the attack.
        maximum_return: For a task with integer returns, the largest possible one. It selects
            Clopper-Pearson bounds, which are tighter than the default DKW band.
        confidence: Probability that the bounds hold, for all budgets at once.

    Returns:
        The lower bound for each budget, with the shape of `budget`.

    Raises:
        InputError: If an argument is out of range, or a return is not finite or is below
            `minimum_return`.
    """
    samples = np.sort(np.asarray(returns, float).ravel())
    shift = np.divide(
        convert_numbers("budget", budget, float, NON_NEGATIVE),
        convert_numbers("sigma", sigma, float, POSITIVE),
    )
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be above 0 and below 1, got {confidence}")
    if not samples.size or not np.isfinite(samples).all():
        raise InputError("returns must be one or more finite numbers; check the runs' status")
    if not -np.inf < minimum_return <= samples[0]:
        raise InputError(
            f"minimum_return must be finite and at most the lowest return, {samples[0]:g}; "
            f"got {minimum_return}"
        )
    if maximum_return is None:
        widths, survival = _bound_survival_by_dkw(samples, minimum_return, 1 - confidence)
    else:
        survival = _bound_survival_by_clopper_pearson(
            samples, minimum_return, maximum_return, 1 - confidence
        )
        widths = np.ones_like(survival)
    attacked_survival = special.ndtr(special.ndtri(survival) - np.expand_dims(shift, -1))
    return minimum_return + attacked_survival @ widths


def _bound_survival_by_dkw(
    samples: Float[np.ndarray, " episodes"], minimum: float, error_probability: float
) -> tuple[Float[np.ndarray, " episodes"], Float[np.ndarray, " episodes"]]:
    """Returns the widths of the steps of the survival function, and a lower bound on each."""
    # The one-sided inequality with Massart's constant holds for error probabilities up to 1/2.
    margin = np.sqrt(-np.log(min(error_probability, 0.5)) / (2 * samples.size))
    survival = 1 - np.arange(samples.size) / samples.size
    return np.diff(samples, prepend=minimum), np.maximum(survival - margin, 0)


def _bound_survival_by_clopper_pearson(
    samples: Float[np.ndarray, " episodes"], minimum: float, maximum: int, error_probability: float
) -> Float[np.ndarray, " thresholds"]:
    """Returns simultaneous lower bounds on P(return >= minimum + i) for i = 1, 2, ..."""
    if not 1 <= maximum - minimum <= MAX_THRESHOLD_COUNT:
        raise InputError(
            f"maximum_return must exceed minimum_return by 1 to {MAX_THRESHOLD_COUNT:,}, got "
            f"{maximum} and {minimum}; omit it to use the DKW band"
        )
    thresholds = minimum + np.arange(1, int(maximum - minimum) + 1)
    success_counts = samples.size - np.searchsorted(samples, thresholds)
    bounds = special.betaincinv(
        success_counts, samples.size - success_counts + 1, error_probability / thresholds.size
    )
    return np.where(success_counts > 0, bounds, 0)
