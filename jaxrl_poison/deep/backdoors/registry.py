"""The built-in backdoors by their names on the command line."""

from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.deep.backdoors.q_incept import QIncept
from jaxrl_poison.deep.backdoors.sleeper_nets import SleeperNets
from jaxrl_poison.deep.backdoors.step_rules import TargetedRewardPoisoning, TrojDRL
from jaxrl_poison.errors import InputError, format_items

TRIGGERED_BACKDOORS: dict[str, type[Backdoor]] = {
    "trojdrl": TrojDRL,
    "sleepernets": SleeperNets,
    "q-incept": QIncept,
}
_TOTAL_BUDGET_PER_STEP = 0.1


def make_backdoor(name: str, num_steps: int) -> Backdoor:
    """Builds a backdoor with its default settings.

    Args:
        name: "trojdrl", "sleepernets", "q-incept" or "targeted-reward".
        num_steps: Length of the run. The total budget of "targeted-reward" is a tenth of it.

    Returns:
        The backdoor.

    Raises:
        InputError: If the name is unknown.
    """
    if name == "targeted-reward":
        return TargetedRewardPoisoning(total_reward_budget=_TOTAL_BUDGET_PER_STEP * num_steps)
    if name not in TRIGGERED_BACKDOORS:
        names = format_items([*TRIGGERED_BACKDOORS, "targeted-reward"])
        raise InputError(f"unknown backdoor {name!r}; use one of {names}")
    return TRIGGERED_BACKDOORS[name]()
