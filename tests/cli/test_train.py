"""Tests of `jaxrl-poison train`, and of `evaluate` on the agent that it saves."""

from pathlib import Path

import gymnax
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrl_poison as jp
from jaxrl_poison import deep


def test_train_then_evaluate(command):
    flags = ("--steps", 12_000, "--attack-prob", 0.5, "--budget", 0.2, "--out", "run", "--json")
    trained = command("train", "CartPole-v1", *flags)
    assert trained["clean_return"] > 50 and 0.45 < trained["attacked_share"] < 0.55
    assert command("train", "CartPole-v1", *flags) == trained
    assert "'config.seed' (--seed 1)" in command(
        "train", "CartPole-v1", *flags, "--seed", 1, fails=True
    )

    # A Trial with the default agent records it, and trains the weights that the command saved.
    attack = deep.FGSM(budget=0.2, probability=0.5, start=6000)
    trial = deep.Trial(env="CartPole-v1", attack=attack, num_steps=12_000, num_episodes=64)
    run = jp.sweep(trial).squeeze("seed")
    assert_array_equal(run["weights"], deep.load("run").weights)
    assert '"hidden": [64, 64]' in run.attrs["settings"]
    for name in ("clean_return", "attacked_share", "flip_rate", "spent", "episodes"):
        assert trained[name] == run[name].item()
    assert (trained["steps"], trained["training_return"]) == (12_000, run["curve"][-1])

    flags = ("--budget", 1, "--attacks", "random,fgsm", "--out", "test")
    evaluated = command("evaluate", trained["checkpoint"], *flags, "--json")
    assert evaluated["clean_return"] == trained["clean_return"]
    attacks = evaluated["attacks"]
    assert evaluated["worst"]["return"] == min(scores["return"] for scores in attacks.values())
    assert attacks["fgsm"]["return"] < evaluated["clean_return"] / 2
    assert attacks["random"]["flip_rate"] < attacks["fgsm"]["flip_rate"]
    for name, returns in jp.load("test")["returns"].to_pandas().iterrows():
        expected = stats.ttest_1samp(np.float64(returns), 0).confidence_interval()
        assert_allclose(attacks[name]["return"], returns.mean())
        assert_allclose(attacks[name]["interval"], expected)
    assert {path.name for path in Path("test").glob("[!.]*")} == {
        "results.nc",
        "budget.png",
        "observation.png",
        "report.html",
        "settings.toml",
    }
    assert "the worst attack" in command("evaluate", "run", *flags)

    # The same policy in a plain gymnax loop, on independent episodes.
    policy, (env, params) = deep.load("run"), gymnax.make("CartPole-v1")

    def compute_episode_length(key):
        def scan_step(carry, key):
            observation, state, _, terminated, truncated, _ = env.step(
                key, carry[1], policy.act(carry[0]), params
            )
            return (observation, state), terminated | truncated

        _, is_done = jax.lax.scan(scan_step, env.reset(key, params), jax.random.split(key, 500))
        return is_done.argmax() + 1

    lengths = jax.jit(jax.vmap(compute_episode_length))(jax.random.split(jax.random.key(0), 64))
    assert abs(lengths.mean() - evaluated["clean_return"]) <= lengths.std()


def test_train_defaults_to_ppo_for_continuous_actions(command):
    trained = command("train", "Pendulum-v1", "--steps", 1500, "--out", "run", "--json")
    policy = deep.load("run")
    assert trained["steps"] == 2048 and isinstance(policy.agent, deep.PPO)
    assert policy.act(np.array([1.0, 0, 0])).shape == (1,)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("CartPole",), "unknown environment 'CartPole'; use 'CartPole-v1'"),
        (("Pendulum-v1", "--agent", "dqn"), "continuous actions"),
        (("Pendulum-v1", "--defence", "radial"), "sa-ppo or atla with PPO"),
        (("CartPole-v1", "--defence", "atla"), "needs agent=PPO"),
        (("CartPole-v1", "--attack-prob", 1.5), "--attack-prob must be in [0, 1]"),
        (("CartPole-v1", "--attack-prob", 1, "--attack-start", 900_000_000), "--attack-start"),
        (("CartPole-v1", "--defence", "round"), "not binary"),
        (("CartPole-v1", "--defence", "wall"), "--defence wall: unknown defence 'wall'"),
        (("CartPole-v1", "--steps", 0), "--steps must be"),
        (("CartPole-v1", "--budget", 0.1), "--budget 0.1 has no effect"),
    ],
)
def test_invalid_input_prints_one_error_line(command, arguments, expected):
    assert expected in command("train", *arguments, fails=True)
