"""rejax's DQN and PPO, with the settings of a `deep.Trial`."""

import gymnax
import rejax

from jaxrl_poison import deep


class LegacyStepWrapper:
    """Merges `terminated` and `truncated` into `done`, as rejax expects of gymnax's `step`."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(vars(self).get("env"), name)

    def step(self, *arguments):
        observation, state, reward, terminated, truncated, info = self.env.step(*arguments)
        return observation, state, reward, terminated | truncated, info


def make_rejax_training(trial):
    """Returns a function from a PRNG key to trained weights. A DQN has rejax's 64 x 64 network."""
    agent, (env, params) = trial.agent, gymnax.make(trial.env.name)
    if isinstance(agent, deep.DQN):
        algorithm_type, state_names = rejax.DQN, ("q_ts",)
        settings = {
            "agent_kwargs": {"activation": "relu"},
            "batch_size": agent.batch_size,
            "buffer_size": min(agent.buffer_size, trial.num_steps),
            "fill_buffer": agent.warmup_steps,
        }
    else:
        algorithm_type, state_names = rejax.PPO, ("actor_ts", "critic_ts")
        settings = {
            "agent_kwargs": {"activation": agent.activation, "hidden_layer_sizes": agent.hidden},
            "num_steps": agent.rollout_length,
            "num_epochs": agent.num_epochs,
            "num_minibatches": agent.num_minibatches,
        }
    algorithm = algorithm_type.create(
        env=LegacyStepWrapper(env),
        env_params=params,
        num_envs=agent.num_envs,
        total_timesteps=trial.num_steps,
        eval_freq=trial.num_steps,
        skip_initial_evaluation=True,
        **settings,
    ).replace(eval_callback=lambda *_: ())

    def train(key):
        state = algorithm.train(key)[0]
        return [getattr(state, name).params for name in state_names]

    return train
