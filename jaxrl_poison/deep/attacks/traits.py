"""What is known about the built-in attacks. A subclass inherits none of it: it may differ."""

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.observation import FGSM, BitFlip, RandomSign, Transfer

_SINGLE_STEP_TYPES = (RandomSign, FGSM, Transfer)


def may_iterate(attack: Attack) -> bool:
    """Returns whether perturbing an observation may take more than one gradient."""
    return "observation" in attack.active_channels and type(attack) not in _SINGLE_STEP_TYPES


def has_single_magnitude(attack: Attack) -> bool:
    """Returns whether all the entries that `attack` changes move equally far, or to a bound."""
    return type(attack) in (*_SINGLE_STEP_TYPES, BitFlip) and attack.norm != "l2"
