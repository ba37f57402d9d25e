"""The sentences that state the threat model of a surface audit."""

from collections.abc import Sequence

from jaxrl_poison.errors import format_items
from jaxrl_poison.tabular.exact.array_types import Policy
from jaxrl_poison.tabular.surfaces.descriptions import describe_support
from jaxrl_poison.tabular.surfaces.robust_policy import AnyAdversary
from jaxrl_poison.tabular.surfaces.substitution import ActionAdversary, ObservationAdversary
from jaxrl_poison.tabular.surfaces.transition_rows import Support

BUDGET_UNITS = {
    "transitions": "L1 change of each row",
    "observations": "probability per step",
    "actions": "probability per step",
}
"""The unit of each surface's budget."""


def describe_threat_model(
    adversary: AnyAdversary,
    policy: Policy,
    support: Support,
    has_list: bool,
    attackable: Sequence[str | int | tuple[str, str]] | None,
) -> str:
    """States what the attacker knows and may do.

    Args:
        adversary: The attacker.
        policy: The audited policy.
        support: Where an attack on transitions may move probability.
        has_list: Whether the user has listed the permitted substitutions.
        attackable: The states and pairs where the attacker may act, or None for all.

    Returns:
        One paragraph.
    """
    sentences = [
        "The agent runs a fixed policy and does not learn. The attacker knows the model, the "
        "policy and the true state."
    ]
    step = "At each step, with a probability equal to the budget, it may"
    if isinstance(adversary, ObservationAdversary):
        states = "a state that --allowed lists for the true one" if has_list else "any state"
        sentences.append(f"{step} show the agent {states}.")
        if excluded_count := adversary.count_excluded(policy):
            sentences.append(
                "It cannot show a state that is terminal, or whose action is unavailable in the "
                f"true state, which excludes {excluded_count:,} substitutions."
            )
    elif isinstance(adversary, ActionAdversary):
        actions = "an action that --allowed lists" if has_list else "any available action"
        sentences.append(f"{step} replace the selected action by {actions}.")
    else:
        sentences.append(
            "At each step it may change the distribution of the outcome by the budget in the L1 "
            "norm, which moves half that much probability."
        )
        sentences.append(describe_support(adversary.model.mdp, support))
    if attackable is not None:
        items = ["=".join(item) if isinstance(item, tuple) else item for item in attackable]
        sentences.append(f"It acts only in {format_items(items)}.")
    sentences.append(
        "An attack that varies over time does no more harm. No other surface is attacked."
    )
    return " ".join(sentences)
