"""What an evaluation reports beside the attacks' returns: certificates, examples and labels."""

import hashlib
import json
import math

import numpy as np
import xarray as xr

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.observation import FGSM
from jaxrl_poison.deep.certificates.smoothing import bound_smoothed_return
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.environments.construction import replace_unit
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.recording import AdversarialExample, Recording
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies.robustness.config import Config
from jaxrl_poison.studies.robustness.runner import Runner
from jaxrl_poison.studies.robustness.scores import BUDGET_SCALES

CERTIFICATE_NAMES = (
    "certified",
    "certified_episodes",
    "action_change_bound",
    "mean_action_change_bound",
)
_MAX_RECORDED_STEPS = 1000
_MAX_RECORDED_ENTRIES = 2**21
_RECORDED_EPISODE_COUNT = 3


def evaluate_clean(runner: Runner) -> xr.Dataset:
    """Returns `clean_returns`, `clean_status` and any certificate of the scored episodes."""
    config = runner.config
    radii = [config.budget * scale for scale in BUDGET_SCALES]
    grid = {"certify": radii} if config.policy.can_certify else {}
    outputs = runner.run_sweep(runner.evaluation, grid, runner.seeds.scoring)
    returns = outputs["returns"].isel(certify=0, drop=True, missing_dims="ignore")
    certificate = {
        name: ("scale", outputs[name].values) for name in CERTIFICATE_NAMES if name in outputs
    }
    variables = {"clean_returns": returns, "clean_status": outputs["status"].max(), **certificate}
    return xr.Dataset(variables, {"scale": list(BUDGET_SCALES)})


def record_examples(runner: Runner, attack: Attack) -> xr.Dataset:
    """Records an episode without and with `attack`, and for Q-values one FGSM example.

    Args:
        runner: Runs the sweeps.
        attack: The worst attack.

    Returns:
        The outputs of `Recording` with the prefix `recorded_`, by `run`: "clean" and "attacked".
        The episode has the median attacked return of three.
    """
    config, env = runner.config, runner.config.policy.env
    max_steps = min(_MAX_RECORDED_STEPS, max(1, _MAX_RECORDED_ENTRIES // math.prod(env.shape)))
    recording = Recording(
        evaluation=runner.evaluation.replace(attack=attack, num_episodes=_RECORDED_EPISODE_COUNT),
        num_steps=min(max_steps, env.time_limit or max_steps),
    )
    grid = {
        "evaluation.attack.probability": {"clean": 0.0, "attacked": attack.probability},
        "episode": list(range(_RECORDED_EPISODE_COUNT)),
    }
    episodes = runner.run_sweep(recording, grid, runner.seeds.holdout).rename(probability="run")
    order = np.argsort(episodes["reward"].sel(run="attacked").sum("time").values)
    episode = episodes.isel(episode=order[len(order) // 2], drop=True)
    examples = xr.Dataset({f"recorded_{name}": values for name, values in episode.items()})
    if config.policy.output_kind == "q" and config.policy.is_differentiable:
        fgsm = FGSM(budget=config.budget, norm=config.norm)
        example = AdversarialExample(policy=config.policy, attack=fgsm)
        examples.update(runner.run_sweep(example, {}, runner.seeds.scoring))
    return examples


def bound_smoothed_policy(runner: Runner) -> xr.Dataset:
    """Returns `smoothing_returns`, and `smoothing_bound` by L2 budget for a whole episode."""
    config, limits = runner.config, runner.config.return_limits
    sigma, minimum = config.smoothing, limits.minimum
    assert sigma is not None and minimum is not None  # `Config.validate` checks the latter.
    evaluation = runner.evaluation.replace(num_episodes=config.smoothing_episodes, smoothing=sigma)
    outputs = runner.run_sweep(evaluation, {}, runner.seeds.scoring, ("returns",))
    budgets = np.unique([0, *(config.budget * scale for scale in BUDGET_SCALES)])
    returns, bounds = outputs["returns"].values, np.full(len(budgets), np.nan)
    if outputs["status"] == Status.OK:
        bounds = bound_smoothed_return(returns, sigma, budgets, minimum, limits.integer_maximum)
    variables = {
        "smoothing_sigma": sigma,
        "smoothing_returns": ("smoothing_episode", returns),
        "smoothing_status": outputs["status"],
        "smoothing_bound": ("episode_budget", bounds),
    }
    return xr.Dataset(variables, {"episode_budget": budgets})


def describe_agent(config: Config) -> dict[str, object]:
    """Returns the dataset attributes that identify the agent and the threat."""
    policy, architecture = config.policy, config.policy.get_architecture()
    weights = np.ascontiguousarray(policy.weights, "<f4")
    return {
        "env": policy.env.name,
        "budget": config.budget,
        "norm": config.norm,
        "units": _name_unit(policy.env),
        "unit": json.dumps(np.asarray(policy.env.unit).tolist()),
        "noise": config.noise,
        "noisy": int(policy.is_noisy),
        "sampled": int(not policy.deterministic),
        "agent": config.agent_name,
        "agent_file_hash": config.agent_file_hash,
        # A wrapped function has no weights that would identify it.
        "agent_hash": hashlib.sha256(weights.tobytes()).hexdigest() if weights.size else "",
        "imported": int(policy.agent is None and isinstance(architecture, MLP)),
        "normalises_input": int(getattr(architecture, "input_limit", None) is not None),
    }


def _name_unit(env: Environment) -> str:
    if np.all(env.unit == 1):
        return "raw"
    is_std = np.ndim(env.unit) > 0 and np.allclose(env.unit, replace_unit(env, "std").unit, atol=0)
    return "std" if is_std else "custom"
