import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxrl_poison import deep
from jaxrl_poison.deep.environments import host
from jaxrl_poison.deep.environments.loading import resolve_game
from jaxrl_poison.deep.environments.registry import get_simulator
from jaxrl_poison.deep.references import import_object
from jaxrl_poison.errors import InputError
from jaxrl_poison.sweeps.identity.program_digest import compute_program_digest

STEP_COUNT = 24


class RandomWalkEnv(gymnasium.Env):
    """Noisy steps, both kinds of episode end, and an observation buffer that it overwrites."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3, start=-1)
    instance_count = total_step_count = 0

    def __init__(self):
        RandomWalkEnv.instance_count += 1
        self.state = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.np_random.normal(), 0
        return self.state, {}

    def step(self, action):
        RandomWalkEnv.total_step_count += 1
        self.state += action + self.np_random.normal(), 1
        return self.state, self.state[0], abs(self.state[0]) > 3, self.state[1] >= 7, {}


@pytest.fixture(autouse=True)
def shorten_rollout(monkeypatch):
    monkeypatch.setattr(host, "_ROLLOUT_STEPS", 20)


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    sys.modules.pop("user_module", None)


@pytest.fixture(scope="module")
def simulator():
    return resolve_game(RandomWalkEnv)


@pytest.fixture(scope="module")
def run_rollouts(simulator):
    """Maps actions `[runs, steps, episodes]` to results. All runs share their resets."""

    def run_episode(key, actions):
        def take_step(state, inputs):
            observation, next_state, *outcome, info = simulator.step(
                inputs[0], state, inputs[1], None
            )
            return next_state, (state.seed, next_state.seed, observation, *outcome, info)

        keys = jax.random.split(key, STEP_COUNT + 1)
        return jax.lax.scan(take_step, simulator.reset(keys[0], None)[1], (keys[1:], actions))[1]

    keys = jax.random.split(jax.random.key(0), 4)
    return jax.jit(jax.vmap(lambda actions: jax.vmap(run_episode, (0, 1))(keys, actions)))


def sample_actions(seed):
    actions = np.random.default_rng(seed).integers(3, size=(3, STEP_COUNT, 4))
    actions[1, :5] = actions[0, :5]  # Two runs are in one state, and then diverge.
    return actions


def check_against_gymnasium(actions, results):
    seeds, next_seeds, observations, rewards, terminated, truncated, info = jax.device_get(results)
    assert terminated.any() and truncated.any()
    assert (seeds[:, :, 0] == seeds[0, :, 0]).all() and len(set(seeds[0, :, 0])) == 4
    for run, episode in np.ndindex(3, 4):
        env = RandomWalkEnv()
        env.reset(seed=int(seeds[run, episode, 0]))
        for step in range(STEP_COUNT):
            index = run, episode, step
            observation, *outcome, _ = env.step(actions[run, step, episode] - 1)
            np.testing.assert_allclose(info["final_observation"][index], observation, 1e-6)
            np.testing.assert_allclose(
                (rewards[index], terminated[index], truncated[index]), outcome, 1e-6
            )
            if any(outcome[1:]):
                observation, _ = env.reset(seed=int(next_seeds[index]))
            np.testing.assert_allclose(observations[index], observation, 1e-6)


def test_nested_vmap_in_threads_matches_gymnasium(run_rollouts):
    inputs = [sample_actions(seed) for seed in (0, 0, 1, 2)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: jax.block_until_ready(run_rollouts(x)), inputs))
    for actions, result in zip(inputs, results, strict=True):
        check_against_gymnasium(actions, result)


def test_abandoned_instances_are_reused(run_rollouts):
    counts = []
    for _ in range(12):
        jax.block_until_ready(run_rollouts(sample_actions(0)))
        counts.append(RandomWalkEnv.instance_count)
    assert counts[-1] == counts[6]


def test_stored_state_resumes_in_another_pool_and_is_replayed_once(simulator):
    key, step = jax.random.key(3), jax.jit(simulator.step)
    _, state = simulator.reset(key, None)
    for action in (0, 2):
        _, state, *_ = step(key, state, action, None)
    assert state.step_count == 2
    expected = step(key, state, 1, None)
    other_step = jax.jit(resolve_game(RandomWalkEnv).step)
    jax.block_until_ready(expected)
    step_count = RandomWalkEnv.total_step_count
    for _ in range(3):
        jax.tree.map(np.testing.assert_array_equal, other_step(key, state, 1, None), expected)
    assert RandomWalkEnv.total_step_count - step_count == 3


def test_registered_environment_has_the_gymnax_units_and_dynamics():
    env, twin = deep.environment("gymnasium:CartPole-v1"), deep.environment("CartPole-v1")
    assert (env.game, env.time_limit, env.can_copy_state) == ("gymnasium:CartPole-v1", 500, False)
    np.testing.assert_array_equal(env.unit, twin.unit)
    keys = jax.random.split(jax.random.key(0))
    state = env.reset(keys[0])
    reference = gymnasium.make("CartPole-v1")
    reference.reset(seed=int(state.simulator_state.seed))
    state, outcome = jax.jit(env.step)(keys, state, jnp.int32(1))
    np.testing.assert_allclose(state.observation * env.unit, reference.step(1)[0], 1e-5)
    assert outcome.score == 1


def test_gymnasium_object_keeps_its_attributes():
    source = gymnasium.make("Pendulum-v1", max_episode_steps=9)
    source.unwrapped.g = 1.0
    env = deep.environment(source, unit="raw")
    assert (env.name, env.is_continuous, env.time_limit) == ("Pendulum-v1", True, 9)
    keys = jax.random.split(jax.random.key(0))
    state = env.reset(keys[0])
    source.reset(seed=int(state.simulator_state.seed))
    state, _ = jax.jit(env.step)(keys, state, jnp.array([5.0]))
    np.testing.assert_allclose(state.observation, source.step(np.float32([2]))[0], 1e-6)


def test_composite_spaces_are_flattened():
    class CompositeEnv(gymnasium.Env):
        observation_space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 9, (2,)))
        action_space = spaces.MultiDiscrete([2, 3], start=[1, 0])

        def reset(self, *, seed=None, options=None):
            return {"a": 0, "b": np.zeros(2)}, {}

        def step(self, action):
            return {"a": 1, "b": action}, 0, False, False, {}

    simulator, key = resolve_game(CompositeEnv), jax.random.key(0)
    assert simulator.action_space(None).n == 6
    observation, *_ = simulator.step(key, simulator.reset(key, None)[1], 5, None)
    np.testing.assert_array_equal(observation, [0, 1, 2, 2])


def test_only_builtin_callbacks_identify_stored_results(simulator):
    def get_untraceable(simulator):
        traced = jax.jit(simulator.reset).trace(jax.random.key(0), None)
        return compute_program_digest(traced, traced.lower()).untraceable

    assert "host callback" in get_untraceable(simulator)
    assert not get_untraceable(get_simulator("gymnasium:CartPole-v1"))


class UnseededEnv(RandomWalkEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class TextActionEnv(RandomWalkEnv):
    action_space = spaces.Text(3)


class WrongShapeEnv(RandomWalkEnv):
    observation_space = spaces.Box(0, 1, (3,))


SHARED_INSTANCE = RandomWalkEnv()


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (UnseededEnv, "different episodes for one seed"),
        (lambda: gymnasium.wrappers.NormalizeObservation(RandomWalkEnv()), "different episodes"),
        (TextActionEnv, "Text actions"),
        (WrongShapeEnv, r"shape \(2,\), but observation_space"),
        (lambda: SHARED_INSTANCE, "same instance twice"),
        (lambda size: RandomWalkEnv(), "without arguments"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "vector environment"),
        ("gymnasium:CartPol-v1", "Did you mean: `CartPole`"),
        ("Hopper-v5", "gymnasium:Hopper-v5"),
        ("math:pi", "gymnax or Gymnasium environment"),
    ],
)
def test_unsupported_environments_raise(game, message):
    with pytest.raises(InputError, match=message):
        deep.environment(game)


def test_references_resolve_in_the_working_directory(user_directory):
    (user_directory / "user_module.py").write_text(
        "import gymnasium, gymnax\n"
        "def make(): return gymnasium.make('FrozenLake-v1')\n"
        "pair = gymnax.make('CartPole-v1')\n"
    )
    with pytest.raises(InputError, match="unknown environment"):
        get_simulator("user_module:make")  # As for a name in a checkpoint.
    with pytest.raises(InputError, match="unknown environment"):
        get_simulator("gymnasium:user_module:CartPole-v1")
    assert "user_module" not in sys.modules
    env = deep.environment("user_module:make")
    assert (env.name, env.shape, env.num_actions) == ("user_module:make", (16,), 4)
    assert deep.environment("user_module:pair").shape == (4,)
    assert import_object("user_module.py:make.__name__") == "make"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("user_module:missing", "defines no 'missing'"),
        ("missing_module:name", "No module named 'missing_module'"),
        ("user_module:", "expected module:object"),
        (".user_module:value", "expected module:object"),
    ],
)
def test_invalid_references_raise(user_directory, reference, message):
    (user_directory / "user_module.py").write_text("value = 1\n")
    with pytest.raises(InputError, match=message):
        import_object(reference)
