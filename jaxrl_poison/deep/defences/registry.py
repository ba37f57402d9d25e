"""The built-in defences by their command-line names."""

from jaxrl_poison.deep.defences.atla import ATLA
from jaxrl_poison.deep.defences.base import Defence, NoDefence
from jaxrl_poison.deep.defences.observation import AdversarialTraining, Round
from jaxrl_poison.deep.defences.regularisers import SADQN, Radial
from jaxrl_poison.deep.defences.sa_ppo import SAPPO
from jaxrl_poison.errors import InputError, format_items

DQN_DEFENCES: dict[str, type[Defence]] = {
    "none": NoDefence,
    "round": Round,
    "adversarial": AdversarialTraining,
    "sa-dqn": SADQN,
    "radial": Radial,
}
DEFENCES: dict[str, type[Defence]] = {**DQN_DEFENCES, "sa-ppo": SAPPO, "atla": ATLA}


def make_defence(name: str, budget: float) -> Defence:
    """Builds a defence with its default settings.

    Args:
        name: A key of `DEFENCES`.
        budget: The L-infinity radius to defend against, if the defence takes one.

    Returns:
        The defence.

    Raises:
        InputError: If `name` is unknown.
    """
    if name not in DEFENCES:
        raise InputError(f"unknown defence {name!r}; choose from {format_items(list(DEFENCES))}")
    defence_type = DEFENCES[name]
    arguments: dict = {"budget": budget} if "budget" in defence_type.field_metadata else {}
    return defence_type(**arguments)
