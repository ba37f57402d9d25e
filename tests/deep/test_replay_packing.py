"""Packing changes no observation that an agent learns from, and makes runs fit on one card."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxrl_poison import deep
from jaxrl_poison.deep.replay_packing import can_pack_replay
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.studies import resilience
from jaxrl_poison.sweeps.execution import chunking, prefix_sharing
from jaxrl_poison.sweeps.execution.compilation import SweepOptions
from jaxrl_poison.sweeps.execution.run_sets import list_schedules
from jaxrl_poison.sweeps.grid import Grid

KEY = jax.random.key(0)
FGSM = deep.FGSM(budget=0.03)
ADVERSARIAL = deep.AdversarialTraining(budget=0.1)


class CustomFGSM(deep.FGSM):
    """May override `__call__`."""


@pytest.mark.parametrize(
    ("attack", "defence", "expected"),
    [
        (FGSM, deep.Round(), True),
        (deep.BitFlip(), deep.Radial(budget=0.1), True),
        (deep.RewardPoisoning(budget=1, target=0), ADVERSARIAL, True),
        (FGSM, ADVERSARIAL, False),
        (FGSM.replace(norm="l2"), deep.NoDefence(), False),
        (deep.PGD(budget=0.03), deep.NoDefence(), False),
        (CustomFGSM(budget=0.03), deep.NoDefence(), False),
    ],
)
def test_only_one_perturbation_of_a_single_magnitude_is_packed(attack, defence, expected):
    env = deep.environment("Breakout-MinAtar")
    assert can_pack_replay(env, attack, defence, "both") == expected
    assert can_pack_replay(env, attack, defence, "none")
    assert not can_pack_replay(deep.environment("CartPole-v1"), attack, defence, "both")


def test_default_run_under_fgsm_needs_at_most_16_megabytes():
    trial = deep.Trial(env="Breakout-MinAtar", attack=FGSM)
    carry = jax.eval_shape(trial.init_state, KEY)
    program = jax.jit(trial.run_steps, donate_argnums=1).lower(KEY, carry, 0, 1).compile()
    memory = program.memory_analysis()
    byte_count = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    byte_count += memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert byte_count <= 16e6
    assert 2 * byte_count <= trial.plan(set(), wide=True).run_bytes <= 3 * byte_count


def test_fork_of_a_packed_prefix_holds_the_observations_of_an_unpacked_run():
    attack, agent = deep.PGD(budget=0.1, start=16), deep.DQN(hidden=(2,), return_steps=1)
    trial = deep.Trial(env="Breakout-MinAtar", agent=agent, attack=attack, num_steps=32)
    trial = trial.replace(replay_keeps="state")
    prefix, _ = trial.get_shared_prefix()
    observations = np.float32(np.random.default_rng(0).random((1, 8, 10, 10, 4)) < 0.3)
    steps = Trajectory(observations, observations, *np.ones((5, 1, 8), bool))

    @jax.jit
    def fork(trial, prefix):
        carry = prefix.init_state(KEY)
        state = prefix.agent.overwrite(prefix._make_setup(), carry.agent, 1, steps)
        assert "codes" in state.buffer
        return trial.fork_state(carry._replace(agent=state)).agent.buffer

    buffer = fork(trial, prefix)
    expected = np.zeros((40, 400))
    expected[8:16] = observations.reshape(8, -1)
    assert_array_equal([buffer["clean"], buffer["perturbed"]], [expected, expected])


def test_controls_of_pgd_get_their_own_batch_and_those_of_fgsm_do_not():
    for attack, batch_count in ((deep.PGD(budget=0.1), 2), (FGSM, 1)):
        trial = deep.Trial(env="CartPole-v1", attack=attack)
        grid = Grid(trial, {"attack.budget": [0, 0.1], "attack.probability": [0, 1]}, seeds=2)
        assert len(list_schedules(grid, grid.build_groups())) == batch_count


class PlanningDoneError(Exception):
    """Stops a study before its first sweep compiles."""


def test_resilience_with_64_seeds_is_one_chunk_on_an_80_gigabyte_card(monkeypatch):
    def plan_sweep(trial, entries, seeds):
        grid = Grid(trial, entries, seeds)
        groups, options = grid.build_groups(), SweepOptions(None, True, None, None)
        parallelism = prefix_sharing.plan_parallelism(groups, options)
        is_pending = np.ones(grid.run_count, bool)
        schedules = list_schedules(grid, groups)
        [chunk] = prefix_sharing.partition_schedules(schedules, is_pending, *parallelism)
        assert (len(chunk.indices), len(chunk.prefix.rows)) == (384, 64)
        raise PlanningDoneError

    monkeypatch.setattr(chunking, "is_on_cpu", lambda: False)
    # JAX allocates 75% of a card's memory.
    monkeypatch.setattr(chunking, "_get_available_device_bytes", lambda: 60 * 10**9)
    monkeypatch.setattr(prefix_sharing, "get_available_memory", lambda: 16 * 10**9)
    monkeypatch.setattr(resilience, "sweep", plan_sweep)
    config = resilience.configure(quick=False, seeds=64, env="Breakout-MinAtar")
    for exploration in ("epsilon", "noisy"):
        monkeypatch.setattr(resilience, "_AGENT_TITLES", {exploration: ""})
        with pytest.raises(PlanningDoneError):
            resilience.run(config)
