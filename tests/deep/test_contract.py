"""The contract that every deep attack, agent and defence satisfies."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.environments import SMALL_AGENT, SMALL_PPO, SMALL_TRIAL

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.defences import DEFENCES, make_defence

EPSILON_TRIAL = SMALL_TRIAL.replace(num_steps=240)
NOISY_TRIAL = EPSILON_TRIAL.replace(agent=SMALL_AGENT.replace(exploration="noisy"))
PPO_TRIAL = EPSILON_TRIAL.replace(agent=SMALL_PPO)
SURROGATE = EPSILON_TRIAL.policy(np.random.default_rng(0).normal(size=EPSILON_TRIAL.network.size))
# Compilation dominates the time, so each attack is paired with only one agent and one defence.
CASES = [
    (deep.RandomSign(budget=0), EPSILON_TRIAL, "radial"),
    (deep.FGSM(budget=0), PPO_TRIAL, "sa-ppo"),
    (deep.PGD(budget=0, steps=2, draws=2), NOISY_TRIAL, "none"),
    (deep.Timed(budget=0, steps=2, threshold=0.01), EPSILON_TRIAL, "sa-dqn"),
    (deep.Transfer(budget=0, surrogate=SURROGATE), EPSILON_TRIAL, "none"),
    (deep.BitFlip(budget=0), EPSILON_TRIAL, "round"),
    (deep.RewardPoisoning(budget=0, target=0), EPSILON_TRIAL, "adversarial"),
    (deep.RandomAction(budget=0), EPSILON_TRIAL, "none"),
]
ENSEMBLE_CASES = [
    (deep.MAD(budget=0.25, steps=2), PPO_TRIAL),
    (deep.TargetedPGD(budget=0.25, target=0, steps=2), EPSILON_TRIAL),
    (deep.LookAhead(budget=0.25, width=2, horizon=2, period=1), PPO_TRIAL),
]


def test_cases_cover_every_attack_and_defence():
    classes = [value for value in vars(deep).values() if isinstance(value, type)]
    attack_types = {cls for cls in classes if issubclass(cls, deep.Attack)}
    # These need a trained attacker or a critic Q(s, a), so the ensemble's tests cover them.
    exempt_types = {deep.Attack, deep.NoAttack, deep.CriticAttack, deep.LearnedAttack}
    covered_types = {type(attack) for attack, *_ in (*CASES, *ENSEMBLE_CASES)}
    assert covered_types == attack_types - exempt_types
    # ATLA compiles two agents, so its own tests cover it with fewer programs.
    assert {defence_name for _, _, defence_name in CASES} == set(DEFENCES) - {"atla"}


@pytest.mark.parametrize(
    ("attack", "trial", "defence_name"), CASES, ids=[type(case[0]).__name__ for case in CASES]
)
def test_attack_uses_its_budget_compiles_once_and_vectorises(
    attack, trial, defence_name, compilations
):
    control = trial.replace(defence=make_defence(defence_name, 0.1).replace(start=0))
    attacked, is_on_actions = control.replace(attack=attack), "action" in attack.active_channels
    budget = 1 if attack.norm == "l0" or is_on_actions else 0.25
    sequential = jp.sweep(attacked, {"attack.budget": [0, budget]})
    assert_allclose(sequential["action_spent" if is_on_actions else "spent"][:, 0], [0, budget])
    assert abs(sequential["weights"].diff("budget")).max() > 1e-3

    compilation_count = len(compilations)
    grid = {"attack.probability": [0.5], "agent.discount": [0.3], "agent.step_size": [0.01]}
    jp.sweep(attacked, grid, seeds=[5])
    assert len(compilations) == compilation_count

    vectorised = jp.sweep(attacked, {"attack.budget": [0, budget]}, layout="wide")
    assert_allclose(vectorised["weights"], sequential["weights"], atol=1e-4)
    assert_allclose(jp.sweep(control)["weights"], sequential["weights"][0], atol=1e-4)


@pytest.mark.parametrize(
    ("attack", "trial"), ENSEMBLE_CASES, ids=[type(case[0]).__name__ for case in ENSEMBLE_CASES]
)
def test_attack_of_the_ensemble_stays_within_its_budget_in_training(attack, trial):
    run = jp.sweep(trial.replace(attack=attack))
    assert 0.1 < run["spent"].item() <= 0.25 and run["attacked_share"].item() > 0
