"""The schema of policy.json, and the conversion between it and a `Policy`.

Format 2 holds only DQNs. It lacks `architecture`, `deterministic`, the agent's `name` and the
environment's `input_unit`. Format 1 also lacks `input_unit` and `weights_file`, and has another
kind of weights file.
"""

import hashlib
import json

import jax
import numpy as np
from jaxtyping import Float

from jaxrl_poison._version import __version__
from jaxrl_poison.deep.checkpoints.components import (
    AGENT_SCHEMAS,
    DEFENCE_SCHEMAS,
    MLP_SCHEMA,
    Settings,
    decode_named,
)
from jaxrl_poison.deep.defences.base import Defence, NoDefence
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.environments.construction import EnvironmentLike, environment
from jaxrl_poison.deep.environments.loading import resolve_game
from jaxrl_poison.deep.environments.registry import get_simulator
from jaxrl_poison.deep.networks.architectures import Architecture, check_parameter_shapes
from jaxrl_poison.deep.networks.functional import NetworkBuilder
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array

FORMAT_VERSION = 3
REQUIRED_KEYS = frozenset({"format_version", "written_by", "sha256"})
"""The keys that identify a policy.json of any format."""
_POLICY_KEYS = ("env", "agent", "architecture", "defence", "own", "input_unit", "deterministic")
"""The keys that define the policy. "own" lists the custom components, whose code is not stored."""

type StoredArrays = dict[str, Float[np.ndarray, " *dims"]]
"""The network's parameters by name."""


def encode_policy(policy: Policy, weights_file: str) -> Settings:
    """Returns the content of policy.json for `policy`, whose weights are in `weights_file`."""
    env = policy.env
    defence_names = {schema.cls: name for name, schema in DEFENCE_SCHEMAS.items()}
    defence = policy.defence if type(policy.defence) in defence_names else NoDefence()
    defence_name = defence_names[type(defence)]
    # Only the leaves of the parameters are stored, so their structure must be the default one.
    structures = set(map(jax.tree.structure, (env.params, env.simulator.default_params)))
    custom_flags = {
        "env": not isinstance(env.game, str) or len(structures) > 1,
        "network": get_network_builder(policy) is not None,
        "defence": policy.defence.filters and not defence.filters,
    }
    values = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "env": {
            "name": env.name,
            "params": jax.tree.leaves(env.params),
            "unit": env.unit,
            "sticky_prob": env.sticky_prob,
            "input_unit": env.input_unit,
        },
        **_encode_network(policy),
        "defence": {"name": defence_name, **DEFENCE_SCHEMAS[defence_name].encode(defence)},
        "own": [name for name, flag in custom_flags.items() if flag],
        "input_unit": policy.input_unit,
        "deterministic": policy.deterministic,
        "weights_file": weights_file,
    }
    settings = json.loads(json.dumps(values, default=lambda array: array.tolist()))
    return {**settings, "sha256": compute_digest(settings, policy.weights)}


def decode_policy(
    settings: Settings,
    arrays: StoredArrays,
    env: EnvironmentLike | None,
    network: NetworkBuilder | None,
    defence: Defence | None,
) -> Policy:
    """Builds the stored policy.

    Args:
        settings: The content of policy.json, in the current format.
        arrays: The stored parameters.
        env: Replaces the stored environment, as in `load`.
        network: The builder of a custom network.
        defence: Replaces the stored defence.

    Returns:
        The policy.

    Raises:
        InputError: If a custom component is missing, or the parameters' shapes differ.
    """
    for name, argument in (("env", env), ("network", network), ("defence", defence)):
        if is_custom(settings, name) and argument is None:
            raise InputError(f"the agent has a custom {name}; use deep.load(path, {name}=...)")
    if defence is None:
        defence = decode_named(DEFENCE_SCHEMAS, settings["defence"])
    env = _decode_environment(settings["env"], env)
    agent, builder = None, {} if network is None else {"network": network}
    if builder and (settings["agent"] or {}).get("name") != "dqn":
        raise InputError("network= applies only to a DQN, and the agent is not one; omit it")
    architecture: Architecture
    if settings["agent"] is None:
        architecture = MLP_SCHEMA.decode(settings["architecture"])
    else:
        agent = decode_named(AGENT_SCHEMAS, settings["agent"], **builder)
        architecture = agent.get_architecture(env)
    remedy = "pass those that the agent was trained with"
    check_parameter_shapes(arrays, architecture.get_shapes(env), remedy)
    return Policy(
        env=env,
        agent=agent,
        architecture=architecture if agent is None else None,
        weights=flatten_arrays(arrays),
        defence=defence,
        input_unit=settings["input_unit"],
        deterministic=settings["deterministic"],
    )


def upgrade_settings(settings: Settings) -> Settings:
    """Adds the keys that an earlier format lacks."""
    if settings["format_version"] >= FORMAT_VERSION:
        return settings
    input_unit = settings.get("input_unit", settings["env"]["unit"])
    return {
        **settings,
        "env": {**settings["env"], "input_unit": input_unit},
        "agent": {"name": "dqn", **settings["agent"]},
        "architecture": None,
        "input_unit": input_unit,
        "deterministic": True,
    }


def get_network_builder(policy: Policy) -> NetworkBuilder | None:
    """Returns the function that builds a DQN's custom network, if the policy has one."""
    return getattr(policy.agent, "network", None)


def is_custom(settings: Settings, component: str) -> bool:
    """Returns whether the stored "env", "network" or "defence" was user code."""
    return component in settings["own"]


def is_same_policy(stored: Settings, settings: Settings, weights: Float[Array, " weight"]) -> bool:
    """Returns whether `stored`, in any format, is intact and has these settings and weights."""
    if stored["sha256"] != compute_digest(stored, weights):
        return False
    return all(upgrade_settings(stored).get(key) == settings[key] for key in _POLICY_KEYS)


def flatten_arrays(arrays: StoredArrays) -> Float[np.ndarray, " weight"]:
    """Concatenates the arrays in the order of their names, as the digest covers them."""
    return np.concatenate([np.ravel(arrays[name]) for name in sorted(arrays)])


def compute_digest(settings: Settings, weights: Float[Array, " weight"]) -> str:
    """Returns the SHA-256 of all other settings and of the little-endian float32 weights."""
    covered = {key: value for key, value in settings.items() if key != "sha256"}
    text = json.dumps(covered, sort_keys=True)
    return hashlib.sha256(text.encode() + np.asarray(weights, "<f4").tobytes()).hexdigest()


def _encode_network(policy: Policy) -> Settings:
    """Returns the settings of a built-in agent, or else those of the architecture."""
    for name, schema in AGENT_SCHEMAS.items():
        if isinstance(policy.agent, schema.cls):
            return {"agent": {"name": name, **schema.encode(policy.agent)}, "architecture": None}
    if type(architecture := policy.get_architecture()) is not MLP:
        raise InputError(
            f"a checkpoint holds no code, so it cannot store a {type(architecture).__name__}; "
            "save the function's or module's parameters yourself, or build the policy from a "
            "deep.MLP"
        )
    return {"agent": None, "architecture": MLP_SCHEMA.encode(architecture)}


def _decode_environment(stored: Settings, env: EnvironmentLike | None) -> Environment:
    """Takes from `stored` whatever `env` does not specify."""
    if isinstance(env := resolve_game(env), Environment):
        return env
    game, params = env if isinstance(env, tuple) else (env, None)
    game = stored["name"] if game is None else game
    if params is None:
        # This refuses a stored name that would import user code.
        simulator = get_simulator(game)
        leaves, structure = jax.tree.flatten(simulator.default_params)
        if simulator.name != stored["name"] or len(leaves) != len(stored["params"]):
            raise InputError(
                f"the stored parameters of {stored['name']} do not apply to env={simulator.name}; "
                "pass env=deep.environment(...)"
            )
        params = jax.tree.unflatten(structure, map(np.asarray, stored["params"]))
    options = {name: stored[name] for name in ("unit", "sticky_prob", "input_unit")}
    return environment(game, params, **options)
