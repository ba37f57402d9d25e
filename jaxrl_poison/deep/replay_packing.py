"""Decides whether a replay buffer can pack a run's observations without changing any of them."""

import numpy as np

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.traits import has_single_magnitude
from jaxrl_poison.deep.defences.base import Defence
from jaxrl_poison.deep.defences.observation import Round
from jaxrl_poison.deep.environments.base import Environment


def can_pack_replay(env: Environment, attack: Attack, defence: Defence, replay_keeps: str) -> bool:
    """Returns whether `BinaryCodec` represents every observation of a run without a backdoor."""
    # `env.binary` alone may be an estimate from a random rollout.
    if not (env.properties.binary and env.binary) or np.ndim(env.input_unit):
        return False
    if replay_keeps == "none":
        return True
    if defence.filters and type(defence) is not Round:
        return False
    attacks = [
        each
        for each in (attack, defence.rehearsal())
        if each is not None and "observation" in each.active_channels
    ]
    if len(attacks) != 1:
        return not attacks
    return has_single_magnitude(attacks[0]) and not np.ndim(env.unit)
