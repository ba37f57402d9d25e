"""The stored names and keys of agents, architectures and defences.

Each is a literal in this module, so renaming a class or a field does not change the format.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl_poison.deep.agents.dqn import DQN
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.defences.atla import ATLA
from jaxrl_poison.deep.defences.base import Defence, NoDefence
from jaxrl_poison.deep.defences.observation import AdversarialTraining, Round
from jaxrl_poison.deep.defences.projection import Projection
from jaxrl_poison.deep.defences.regularisers import SADQN, Radial
from jaxrl_poison.deep.defences.sa_ppo import SAPPO
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec

_INFINITY = "inf"

type Settings = dict[str, Any]
"""The content of policy.json, or of one of its objects."""


class Schema[Component: Spec](NamedTuple):
    """The stored form of a class: `fields` maps each JSON key to the name of a field."""

    cls: type[Component]
    fields: Mapping[str, str]

    def encode(self, component: Component) -> Settings:
        """Returns the fields by key. JSON has no infinity, so it is stored as a string."""
        values = {key: getattr(component, name) for key, name in self.fields.items()}
        return values | {key: _INFINITY for key in values if np.array_equal(values[key], math.inf)}

    def decode(self, stored: Settings, **arguments: object) -> Component:
        """Builds the component from its stored fields and from further `arguments`."""
        if unknown_keys := sorted(stored.keys() - self.fields.keys()):
            raise InputError(f"has the unknown settings {unknown_keys}; upgrade jaxrl_poison")
        for key, value in stored.items():
            arguments[self.fields[key]] = math.inf if value == _INFINITY else value
        return self.cls(**arguments)


_DQN_SCHEMA = Schema(
    DQN,
    {
        "hidden": "hidden",
        "convolutions": "convolutions",
        "exploration": "exploration",
        "double": "double",
        "num_envs": "num_envs",
        "steps_per_update": "steps_per_update",
        "batch_size": "batch_size",
        "buffer_size": "buffer_size",
        "return_steps": "return_steps",
        "warmup_steps": "warmup_steps",
        "discount": "discount",
        "step_size": "step_size",
        "anneal": "anneal",
        "huber_limit": "huber_limit",
        "target_period": "target_period",
        "explore_prob": "explore_prob",
        "explore_steps": "explore_steps",
    },
)
_PPO_SCHEMA = Schema(
    PPO,
    {
        "hidden": "hidden",
        "activation": "activation",
        "num_envs": "num_envs",
        "rollout_length": "rollout_length",
        "num_epochs": "num_epochs",
        "num_minibatches": "num_minibatches",
        "normalise_observations": "normalise_observations",
        "action_mapping": "action_mapping",
        "discount": "discount",
        "gae_lambda": "gae_lambda",
        "step_size": "step_size",
        "anneal": "anneal",
        "clip_range": "clip_range",
        "value_weight": "value_weight",
        "entropy_weight": "entropy_weight",
        "max_gradient_norm": "max_gradient_norm",
        "initial_std": "initial_std",
    },
)
AGENT_SCHEMAS: dict[str, Schema[Any]] = {"dqn": _DQN_SCHEMA, "ppo": _PPO_SCHEMA}
MLP_SCHEMA = Schema(
    MLP,
    {
        "hidden": "hidden",
        "activation": "activation",
        "head": "head",
        "action_mapping": "action_mapping",
        "mean_limit": "mean_limit",
        "std": "std",
        "critic": "critic",
        "critic_hidden": "critic_hidden",
        "critic_activation": "critic_activation",
        "num_critics": "num_critics",
        "input_limit": "input_limit",
    },
)
_REGULARISER_FIELDS = {"start": "start", "budget": "budget", "ramp": "ramp", "weight": "weight"}
DEFENCE_SCHEMAS: dict[str, Schema[Defence]] = {
    "none": Schema(NoDefence, {"start": "start"}),
    "round": Schema(Round, {"start": "start"}),
    "adversarial": Schema(
        AdversarialTraining, {"start": "start", "budget": "budget", "probability": "probability"}
    ),
    "projection": Schema(Projection, {"start": "start", "mean": "mean", "basis": "basis"}),
    "sa-dqn": Schema(SADQN, _REGULARISER_FIELDS),
    "radial": Schema(Radial, _REGULARISER_FIELDS),
    "sa-ppo": Schema(SAPPO, _REGULARISER_FIELDS | {"steps": "steps"}),
    "atla": Schema(
        ATLA,
        {
            "start": "start",
            "budget": "budget",
            "ramp": "ramp",
            "adversary_kl_weight": "adversary_kl_weight",
            "adversary_step_ratio": "adversary_step_ratio",
        },
    ),
}


def decode_named[Component: Spec](
    schemas: Mapping[str, Schema[Component]], stored: Settings, **arguments: object
) -> Component:
    """Builds the component whose schema `stored["name"]` selects."""
    fields = dict(stored)
    if (name := fields.pop("name")) not in schemas:
        raise InputError(f"has the unknown component {name!r}; upgrade jaxrl_poison")
    return schemas[name].decode(fields, **arguments)
