"""The digest of a program covers the built-in objects that its callbacks are bound to."""

import jax

from jaxrl_poison import deep
from jaxrl_poison.sweeps.identity import user_code
from jaxrl_poison.sweeps.identity.program_digest import compute_program_digest


def test_atari_callback_is_identified_by_its_game():
    def compute_digest(name):
        traced = jax.jit(deep.environment(name).reset).trace(jax.random.key(0))
        return compute_program_digest(traced, traced.lower())

    pong, breakout = compute_digest("ALE/Pong"), compute_digest("ALE/Breakout")
    assert pong == compute_digest("ALE/Pong") and pong.value != breakout.value
    assert pong.has_host_state and not pong.untraceable
    assert not user_code.has_user_code(deep.Trial(env="ALE/Pong"))
