"""Several stateless attacks in one compiled program."""

import functools

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.spec import field
from jaxrl_poison.validation import STEP

type _Observation = Float[Array, " *shape"]


class AttackSwitch(Attack):
    """Runs one of several attacks that define only `__call__`, selected by a traced index.

    An evaluation takes far longer to compile than to run, and most of its program is the
    environment, which the members then share.

    Attributes:
        members: The attacks, which have the switch's norm.
        index: Index of the member to run.
    """

    members: tuple[Attack, ...]
    index: int = field(default=0, dtype=int, within=STEP)

    def check(self, env: Environment) -> None:
        """Checks that every member applies to `env`."""
        for member in self.members:
            member.check(env)

    def select_member(self, attack: Attack) -> AttackSwitch | None:
        """Builds the switch that runs `attack`, and has the same program as this one.

        Args:
            attack: Any attack.

        Returns:
            That switch, or None if no member has the structure and shapes of `attack`.
        """
        signatures = list(map(_get_signature, self.members))
        if (signature := _get_signature(attack)) not in signatures:
            return None
        index = signatures.index(signature)
        members = (*self.members[:index], attack, *self.members[index + 1 :])
        return self.replace(
            members=members, index=index, budget=attack.budget, probability=attack.probability
        )

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes the selected member's perturbation."""
        branches = [functools.partial(member, key, q, observation) for member in self.members]
        return jax.lax.switch(self.index, branches)


def _get_signature(attack: Attack) -> tuple[object, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(attack)
    return structure, [getattr(leaf, "shape", ()) for leaf in leaves]
