"""Samples the backdoors of the study, and trains its agents."""

import math

import jax
import numpy as np
import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.deep.backdoors.evaluation import BackdoorEvaluation
from jaxrl_poison.deep.backdoors.registry import TRIGGERED_BACKDOORS
from jaxrl_poison.deep.backdoors.triggers import (
    FeatureTrigger,
    PatchTrigger,
    Trigger,
    broadcast_unit,
    compute_extreme_values,
    make_default_trigger,
)
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.studies._common.backdoor_control import USAGE_NAMES
from jaxrl_poison.studies.backdoors.config import Config
from jaxrl_poison.sweeps import sweep

_MAX_TRIGGER_DRAWS = 100
_MAX_CONTROL_SUCCESS_RATE = 0.5


def plant_backdoors(config: Config) -> tuple[xr.Dataset, list[Backdoor], list[xr.Dataset]]:
    """Trains the controls, samples a backdoor for each, and trains the poisoned agents.

    Args:
        config: The settings.

    Returns:
        `weights`, `status` and the use of each budget by `rate` and `seed`, with the controls at
        rate 0; the backdoor of each seed; and the sweeps that ran.
    """
    trial, attack_count = config.build_trial(), len(config.attacks)
    seeds = list(range(attack_count * config.seeds))
    # A run at rate 0 gives the same weights, but would also train Q-Incept's side network.
    controls = sweep(trial, seeds=seeds, outputs=["weights"])
    backdoors, responses = _sample_backdoors(config, controls["weights"].values)
    sweeps, by_rate = [controls, responses], []
    for rate in config.rates:
        by_attack = []
        for index in range(attack_count):
            members = [backdoor.replace(rate=rate) for backdoor in backdoors[index::attack_count]]
            grid = {("backdoor", "seed"): (members, seeds[index::attack_count])}
            poisoned_trial = trial.replace(backdoor=members[0])
            sweeps.append(sweep(poisoned_trial, grid, outputs=["weights", *USAGE_NAMES]))
            by_attack.append(_index_by_seed(sweeps[-1]))
        by_rate.append(xr.concat(by_attack, "seed").sortby("seed").expand_dims(rate=[rate]))
    controls = controls.assign(dict.fromkeys(USAGE_NAMES, 0.0 * controls["status"]))
    return xr.concat([controls.expand_dims(rate=[0.0]), *by_rate], "rate"), backdoors, sweeps


def evaluate_backdoors(
    config: Config, policies: list[deep.Policy], backdoors: list[Backdoor], seeds: list[int]
) -> xr.Dataset:
    """Runs a `BackdoorEvaluation` for each triple of a policy, a backdoor and a seed."""
    # Only the trigger and the target matter, and one class compiles once.
    stimuli = [Backdoor(trigger=item.trigger, target=item.target) for item in backdoors]
    evaluation = BackdoorEvaluation(
        policy=policies[0], backdoor=stimuli[0], num_episodes=config.episodes
    )
    return sweep(evaluation, {("policy", "backdoor", "seed"): (policies, stimuli, seeds)})


def _sample_backdoors(config: Config, weights: np.ndarray) -> tuple[list[Backdoor], xr.Dataset]:
    """Samples a trigger for each control, and a target that it mostly avoids under that trigger."""
    trial, actions = config.build_trial(), range(config.env.num_actions)
    generators = [np.random.default_rng(seed) for seed in range(len(weights))]
    triggers = [_sample_trigger(config.env, generator) for generator in generators]
    responses = evaluate_backdoors(
        config,
        [trial.policy(vector) for vector in weights for _ in actions],
        [Backdoor(trigger=trigger, target=action) for trigger in triggers for action in actions],
        [seed for seed in range(len(weights)) for _ in actions],
    )
    success_rates = responses["attack_success_rate"].values.reshape(len(weights), -1)
    backdoors = []
    for seed, name in enumerate(config.list_attacks()):
        targets = np.flatnonzero(success_rates[seed] <= _MAX_CONTROL_SUCCESS_RATE)
        target = int(generators[seed].choice(targets))
        backdoors.append(TRIGGERED_BACKDOORS[name](trigger=triggers[seed], target=target))
    return backdoors, responses


def _index_by_seed(outputs: xr.Dataset) -> xr.Dataset:
    return outputs.swap_dims({outputs["seed"].dims[0]: "seed"}).reset_coords(drop=True)


def _sample_trigger(env: Environment, generator: np.random.Generator) -> Trigger:
    """Samples a patch of one channel, or one feature at a bound, that is absent at the start."""
    default, unit = make_default_trigger(env), np.asarray(broadcast_unit(env))
    bounds = np.reshape(np.asarray(compute_extreme_values(env)) * unit[None], (2, -1))
    initial = env.reset(jax.random.key(0)).observation * unit
    trigger: Trigger
    for _ in range(_MAX_TRIGGER_DRAWS):
        if isinstance(default, PatchTrigger):
            row, column = generator.integers(np.array(env.shape[:2]) - default.size + 1)
            channel = generator.integers(math.prod(env.shape[2:]))
            trigger, size = (
                default.replace(row=row, column=column, channel=channel),
                default.size**2,
            )
        else:
            index, side = generator.integers(bounds.shape[::-1])
            trigger, size = FeatureTrigger(index=index, value=bounds[side, index]), 1
        # A patch within Breakout's wall of bricks, for example, would change nothing.
        if np.sum(np.abs(trigger(initial) - initial) > 0.1 * unit) == size:
            return trigger
    return default
