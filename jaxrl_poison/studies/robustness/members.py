"""The built-in attacks of the ensemble: their names, where each applies, and the one-step ones."""

import math

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.gradient import MAD, CriticAttack
from jaxrl_poison.deep.attacks.observation import Transfer
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.studies._common.attack_suite import build_attack_suite

DEFAULT = "default"
ONE_STEP_NAMES = (
    *("random", "fgsm", "pgd", "pgd_margin", "pgd_worst", "pgd_averaged", "timed"),
    *("mad", "critic", "transfer"),
)
SEARCH_NAMES = ("policy_search", "pa_ad", "sa_rl", "look_ahead")
"""The costly attacks, in the order in which they run. The last uses a learned attacker's critic."""
ATTACK_NAMES = (*ONE_STEP_NAMES, "pgd_targeted", *SEARCH_NAMES, "bit_flip")
MAX_DIRECT_FEATURES = 64
"""A linear perturbation policy has one weight for each pair of features."""

_DISCRETE_NAMES = ("pgd_margin", "pgd_worst", "timed")
_GRADIENT_FREE_NAMES = (DEFAULT, "random", "transfer", "policy_search", "sa_rl")


def find_obstacle(name: str, policy: Policy, surrogate: Policy | None) -> str:
    """Returns why an attack does not apply, as a predicate of its name, or "" if it applies."""
    env = policy.env
    has_many_features = math.prod(env.shape) > MAX_DIRECT_FEATURES
    needs_gradients = name not in _GRADIENT_FREE_NAMES or (
        name == "policy_search" and has_many_features
    )
    obstacles = {
        "needs discrete actions": name in _DISCRETE_NAMES and env.is_continuous,
        "needs a NoisyNet agent": name == "pgd_averaged" and not policy.is_noisy,
        "needs a critic Q(s, a)": name == "critic" and not policy.has_action_value,
        "needs a surrogate (--surrogate)": name == "transfer" and surrogate is None,
        "needs binary observations": name == "bit_flip" and not env.is_binary,
        "needs a policy with gradients": needs_gradients and not policy.is_differentiable,
        "does not scale to Atari frames": name in SEARCH_NAMES and env.properties.has_frame_stack,
        "needs a simulator that can be copied": name == "look_ahead" and not env.can_copy_state,
    }
    return next((text for text, applies in obstacles.items() if applies), "")


def list_default_names(policy: Policy, surrogate: Policy | None) -> list[str]:
    """Lists the attacks that "default" stands for, before those with an obstacle are skipped."""
    env = policy.env
    uses_sa_rl = env.is_continuous or not policy.is_differentiable
    is_excluded = {
        **dict.fromkeys(_DISCRETE_NAMES, env.is_continuous),
        "pgd_averaged": not policy.is_noisy,
        "mad": policy.output_kind == "q",
        "critic": not env.is_continuous,
        "transfer": surrogate is None,
        "pa_ad": env.is_continuous,
        "sa_rl": not uses_sa_rl,
        "bit_flip": not env.is_binary,
    }
    return [name for name in ATTACK_NAMES if not is_excluded.get(name)]


def build_one_step_attacks(budget: float, norm: str, surrogate: Policy | None) -> dict[str, Attack]:
    """Builds the attacks that have no setting to choose, whether or not they apply."""
    attacks = build_attack_suite(budget, is_noisy=True)
    attacks |= {"mad": MAD(budget=budget), "critic": CriticAttack(budget=budget)}
    if surrogate is not None:
        attacks["transfer"] = Transfer(budget=budget, surrogate=surrogate)
    return {name: attack.replace(norm=norm) for name, attack in attacks.items()}
