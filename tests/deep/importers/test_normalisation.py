import numpy as np
import pytest
from support.agent_files import (
    apply_linear_layers,
    describe_array,
    describe_box,
    make_linear_layers,
    make_sb3_file,
    make_vec_normalize_file,
    make_zip,
)

from jaxrl_poison.deep.importers.loading import import_policy
from jaxrl_poison.errors import InputError

MEAN, STD = np.array([0.1, 0, 0, -1]), np.array([2, 1, 0.5, 0.1])
STATISTICS = make_vec_normalize_file(MEAN, STD**2, clip_obs=3.0)
OTHER_STATISTICS = make_vec_normalize_file(MEAN + 1, STD**2)
OBSERVATIONS = np.float32(np.random.default_rng(0).normal(size=(64, 4)))
TENSORS = make_linear_layers(["action_net"], (4, 2)) | make_linear_layers(["value_net"], (4, 1))
RAW = [0.3, 0.1, 0.1, -0.9]
ZOO_CONFIG = "!!python/object/apply:collections.OrderedDict\n- - - normalize\n    - {}\n"


def normalise(observations):
    return ((observations - MEAN) / STD).clip(-3, 3)


def make_ppo(original):
    data = {"_last_obs": describe_array(RAW), "_last_original_obs": original}
    return make_sb3_file("common", TENSORS, **data)


def make_dqn(received, dtype=np.float32, raw=RAW, **data):
    data |= {
        "_last_obs": describe_array(received, dtype),
        "_last_original_obs": describe_array(raw),
    }
    return make_sb3_file("dqn", make_linear_layers(["q_net.q_net.0"], (4, 2)), **data)


NORMALISED_PPO, PLAIN_PPO = make_ppo(describe_array(RAW)), make_ppo(None)
NORMALISED_DQN, PLAIN_DQN = make_dqn(normalise(RAW)), make_dqn([0.3, 0.2, 0.1, -1])


@pytest.fixture
def import_first(write_file, cartpole):
    """Writes files by name, and imports the first."""

    def import_file(contents, **options):
        paths = [write_file(name, content) for name, content in contents.items()]
        return import_policy(paths[0], cartpole, **options)

    return import_file


def assert_inputs(policy, inputs):
    expected = apply_linear_layers(TENSORS, ["action_net"], None, inputs)
    np.testing.assert_allclose(policy(OBSERVATIONS).scores, expected, atol=1e-4)


@pytest.mark.parametrize(
    "contents",
    [
        {"Env.zip": NORMALISED_PPO, "Env/vecnormalize.pkl": STATISTICS},
        {"best_model.zip": PLAIN_DQN, "Env.zip": b"", "Env/vecnormalize.pkl": STATISTICS},
        {"a.zip": NORMALISED_PPO, "b.zip": b"", "stats.pkl": STATISTICS, "replay.pkl": b"."},
        {"a.zip": NORMALISED_DQN, "1.pkl": OTHER_STATISTICS, "2.pkl": STATISTICS},
        {"a.zip": PLAIN_DQN, "vec_normalize.pkl": STATISTICS},
        {
            "rl_model_50_steps.zip": NORMALISED_PPO,
            "rl_model_vecnormalize_5_steps.pkl": OTHER_STATISTICS,
            "rl_model_vecnormalize_50_steps.pkl": STATISTICS,
        },
    ],
)
def test_statistics_are_found(import_first, contents):
    assert_inputs(import_first(contents), normalise(OBSERVATIONS))


@pytest.mark.parametrize(
    "contents",
    [
        {"a.zip": PLAIN_DQN},
        {"a.zip": PLAIN_PPO, "vecnormalize.pkl": STATISTICS},
        {"a.zip": PLAIN_DQN, "a/config.yml": ZOO_CONFIG.format("false").encode()},
        {"a.zip": PLAIN_DQN, "config.yml": b'normalize: "dict(norm_obs=False)"'},
        {"a.zip": NORMALISED_PPO, "a.pkl": make_vec_normalize_file(MEAN, STD, norm_obs=False)},
    ],
)
def test_plain_agents_get_raw_observations(import_first, contents):
    assert_inputs(import_first(contents), OBSERVATIONS)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a.zip": NORMALISED_PPO}, "_last_original_obs"),
        ({"a.zip": make_dqn([0, 0, 1, 0])}, "no raw observation"),
        ({"a.zip": make_dqn(RAW, np.float64)}, "no raw observation"),
        (
            {
                "a.zip": make_dqn(
                    [0.5, 0.5, 0, 0],
                    raw=[0.6, 0.8, 0, 0],
                    observation_space=describe_box([-1] * 4, [1] * 4),
                )
            },
            "no raw observation",
        ),
        ({"a.zip": PLAIN_DQN, "a/config.yml": ZOO_CONFIG.format("true").encode()}, "config.yml"),
        ({"a.zip": PLAIN_DQN, "config.yml": b"normalize: {norm_reward: false}"}, "config.yml"),
        ({"a.zip": NORMALISED_PPO, "1.pkl": STATISTICS, "2.pkl": STATISTICS}, "cannot tell"),
        ({"a.zip": PLAIN_DQN, "b.zip": b"", "vecnormalize.pkl": STATISTICS}, "cannot tell"),
        ({"a.zip": PLAIN_DQN, "vecnormalize.pkl": STATISTICS[:40]}, "truncated"),
        ({"a.zip": PLAIN_DQN, "a.pkl": make_vec_normalize_file([0], [1])}, "have 1 features"),
        ({"a.zip": PLAIN_DQN, "a.pkl": make_vec_normalize_file(MEAN, -STD)}, "var"),
    ],
)
def test_missing_or_invalid_statistics_raise_unless_disabled(import_first, contents, message):
    with pytest.raises(InputError, match=message):
        import_first(contents)
    assert_inputs(import_first(contents, vec_normalize=False), OBSERVATIONS)


def test_corrupt_npz_header_raises(import_first, write_file):
    path = write_file("moments.npz", make_zip({"mean.npy": b"\x93NUMPY\x01\x00\x02\x00{'"}))
    with pytest.raises(InputError, match="corrupt"):
        import_first({"a.zip": PLAIN_DQN}, vec_normalize=path)


def test_explicit_statistics_take_precedence(import_first, write_file):
    path = write_file("elsewhere/statistics.bin", STATISTICS)
    policy = import_first({"a.zip": NORMALISED_PPO, "a.pkl": OTHER_STATISTICS}, vec_normalize=path)
    assert_inputs(policy, normalise(OBSERVATIONS))
