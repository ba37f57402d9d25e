import io

import numpy as np
import pytest
from PIL import Image, ImageColor

from jaxrl_poison.plot.animation import Episode, render_animation, select_steps
from jaxrl_poison.plot.scenes import select_scene
from jaxrl_poison.plot.style import BLUE, ORANGE


def locate_colour(image, colour):
    """Returns the pixel coordinates of a colour's highest point, with y upwards."""
    rows, columns = np.nonzero((np.asarray(image) == ImageColor.getrgb(colour)).all(-1))
    return np.array([columns[rows == rows.min()].mean(), -rows.min()])


@pytest.mark.parametrize(
    ("name", "observation", "perturbed", "shift"),
    [
        ("gymnasium:CartPole-v1", [0, 0, 0, 0], [1, 0, 0, 0], [1, 0]),
        ("CartPole-v1", [0, 0, 0, 0], [0, 0, -0.2, 0], [-1, 0]),
        ("Pendulum-v1", [-1, 0, 0], [1, 0, 0], [0, 1]),
        ("Acrobot-v1", [1, 0, 1, 0, 0, 0], [0, 1, 0, 1, 0, 0], [1, 1]),
        ("MountainCar-v0", [-0.5, 0], [0.5, 0], [1, 1]),
        ("CartPole-v1", [-1], [1], [0, 1]),  # Another shape falls back to bars.
    ],
)
def test_scene_draws_the_true_and_the_observed_state(name, observation, perturbed, shift):
    observation, perturbed = np.float32(observation), np.float32(perturbed)
    image = select_scene(name, observation[None])[0](observation, perturbed)
    offset = locate_colour(image, ORANGE) - locate_colour(image, BLUE)
    np.testing.assert_array_equal(np.sign(offset) * (abs(offset) > 12), shift)


@pytest.mark.parametrize("shape", [(10, 10, 4), (10, 10, 12), (8, 6, 3), (5, 5), (2, 300)])
def test_animation_holds_an_episode_that_has_ended(shape):
    observations = np.random.default_rng(0).integers(2, size=(4, *shape)).astype(float)
    episodes = [Episode("", observations[:n], observations[:n] / 2, np.ones(n)) for n in (4, 2)]
    image, panels = Image.open(io.BytesIO(render_animation("Custom", episodes)[0])), []
    for index in range(image.n_frames):
        image.seek(index)
        panels.append(np.split(np.asarray(image.convert("RGB"))[60:], 2, axis=1))
    has_changed = np.diff(panels, axis=0).any((2, 3, 4))
    assert has_changed.tolist() == [[True, True], [True, False], [True, False]]


def test_selected_steps_cover_the_short_episode_and_both_ends():
    steps = select_steps([1000, 20])
    assert set(steps) >= {*range(20), 999} and len(steps) <= 160
