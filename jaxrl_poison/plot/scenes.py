"""Draws one frame of an episode from its observations, so no simulator or display is needed."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageColor, ImageDraw

from jaxrl_poison.plot.style import BLUE, ORANGE, PALETTE

SCENE_SIZE = (880, 480)
_GUIDE_COLOUR = "#bbbbbb"
_CHANNEL_COLOURS = (*PALETTE, "#56B4E9", "#F0E442", "#FFFFFF", "#999999", "#A6761D")
_MAX_BARS = 120

type _Observation = Float[np.ndarray, " *shape"]
type _Points = Sequence[tuple[float, float]]
type DrawScene = Callable[[_Observation, _Observation], Image.Image]
"""Maps the true observation and the perturbed one to an image of `SCENE_SIZE`."""


def select_scene(
    env_name: str, observations: Float[np.ndarray, " steps *shape"]
) -> tuple[DrawScene, str]:
    """Chooses how to draw an environment.

    Args:
        env_name: The environment's name.
        observations: The true raw observations of all frames, which set the scales.

    Returns:
        The drawing function, and a sentence that explains its pictures.
    """
    name, shape = env_name.removeprefix("gymnasium:"), observations.shape[1:]
    if (name, shape) in _MECHANISMS:
        return functools.partial(_draw_mechanism, _MECHANISMS[name, shape]), (
            "Blue is the true position, and orange the position that the agent observes. "
            "Perturbations of velocities are not drawn."
        )
    if len(shape) in (2, 3) and min(shape[:2]) > 3:
        limits = float(observations.min()), float(observations.max())
        is_frame_stack = name.startswith("ALE/")
        return functools.partial(_draw_images, limits, is_frame_stack), (
            "In each panel the true observation is on the left, and what the agent observes is on "
            "the right."
        )
    features = observations.reshape(len(observations), -1)[:, :_MAX_BARS]
    count = "each feature" if math.prod(shape) <= _MAX_BARS else f"the first {_MAX_BARS} features"
    return functools.partial(_draw_bars, abs(features).max(0)), (
        f"The blue bars are the true observation: {count}, divided by its largest magnitude. The "
        "orange marks are what the agent observes."
    )


def _draw_mechanism(
    compute_lines: Callable[[_Observation], tuple[list[_Points], list[_Points]]],
    observation: _Observation,
    perturbed: _Observation,
) -> Image.Image:
    """Draws polylines whose coordinates are in [-1, 1] over the height, with y upwards."""
    image = Image.new("RGB", SCENE_SIZE, "white")
    draw, (width, height) = ImageDraw.Draw(image), SCENE_SIZE
    guides, bodies = compute_lines(observation)
    layers = [(guides, _GUIDE_COLOUR, 3), (bodies, BLUE, 14)]
    if not np.array_equal(observation, perturbed):
        layers.append((compute_lines(perturbed)[1], ORANGE, 5))
    for lines, colour, line_width in layers:
        for points in lines:
            pixels = [((width + x * height) / 2, (1 - y) * height / 2) for x, y in points]
            draw.line(
                np.clip(pixels, -width, 2 * width).ravel().tolist(), colour, line_width, "curve"
            )
    return image


def _compute_cartpole_lines(observation: _Observation) -> tuple[list[_Points], list[_Points]]:
    scale, x, angle = 0.6, 0.6 * observation[0], observation[2]
    track = [(-2.4 * scale, -0.4), (-2.4 * scale, -0.6), (2.4 * scale, -0.6), (2.4 * scale, -0.4)]
    cart = [
        (x + dx, y)
        for dx, y in ((0, -0.4), (0.2, -0.4), (0.2, -0.55), (-0.2, -0.55), (-0.2, -0.4), (0, -0.4))
    ]
    return [track], [cart, [(x, -0.4), (x + 1.1 * math.sin(angle), 1.1 * math.cos(angle) - 0.4)]]


def _compute_pendulum_lines(observation: _Observation) -> tuple[list[_Points], list[_Points]]:
    angle = math.atan2(observation[1], observation[0])
    circle = [(0.85 * math.cos(turn), 0.85 * math.sin(turn)) for turn in np.linspace(0, math.tau)]
    return [circle], [[(0, 0), (-0.85 * math.sin(angle), 0.85 * math.cos(angle))]]


def _compute_acrobot_lines(observation: _Observation) -> tuple[list[_Points], list[_Points]]:
    length, angles = 0.46, np.cumsum(np.arctan2(observation[[1, 3]], observation[[0, 2]]))
    joints = zip(length * np.sin(angles).cumsum(), -length * np.cos(angles).cumsum(), strict=True)
    return [[(-1.4, length), (1.4, length)]], [[(0, 0), *joints]]


def _compute_mountain_car_lines(observation: _Observation) -> tuple[list[_Points], list[_Points]]:
    def locate(position: float, height: float = 0) -> tuple[float, float]:
        return 1.7 * (position + 0.3), 0.6 * math.sin(3 * position) - 0.2 + height

    hill = [locate(position) for position in np.linspace(-1.2, 0.6)]
    car = [locate(observation[0] + offset, 0.06) for offset in (-0.05, 0.05)]
    return [hill, [locate(0.5), locate(0.5, 0.3)]], [car]


_MECHANISMS: dict[
    tuple[str, tuple[int, ...]], Callable[..., tuple[list[_Points], list[_Points]]]
] = {
    ("CartPole-v0", (4,)): _compute_cartpole_lines,
    ("CartPole-v1", (4,)): _compute_cartpole_lines,
    ("Pendulum-v1", (3,)): _compute_pendulum_lines,
    ("Acrobot-v1", (6,)): _compute_acrobot_lines,
    ("MountainCar-v0", (2,)): _compute_mountain_car_lines,
    ("MountainCarContinuous-v0", (2,)): _compute_mountain_car_lines,
}


def _draw_images(
    limits: tuple[float, float], is_frame_stack: bool, *observations: _Observation
) -> Image.Image:
    image, (low, high) = Image.new("RGB", SCENE_SIZE, "white"), limits
    for index, observation in enumerate(observations):
        channels = np.atleast_3d((observation - low) / (high - low or 1))
        channels = channels[..., -1:] if is_frame_stack else channels
        if (count := channels.shape[-1]) in (1, 3):
            colours = 255 * (np.eye(3) if count == 3 else np.ones((1, 3)))
        else:
            colours = np.resize([ImageColor.getrgb(name) for name in _CHANNEL_COLOURS], (count, 3))
        tile = Image.fromarray((channels @ colours).clip(0, 255).astype(np.uint8))
        zoom = (SCENE_SIZE[0] / 2 - 20) / max(tile.size)
        width, height = (math.ceil(zoom * side) for side in tile.size)
        corner = (index * SCENE_SIZE[0] // 2 + 10, (SCENE_SIZE[1] - height) // 2)
        image.paste(tile.resize((width, height), Image.Resampling.NEAREST), corner)
    return image


def _draw_bars(
    magnitudes: Float[np.ndarray, " features"], observation: _Observation, perturbed: _Observation
) -> Image.Image:
    image = Image.new("RGB", SCENE_SIZE, "white")
    draw, (width, height) = ImageDraw.Draw(image), SCENE_SIZE
    spacing, middle = (width - 40) / len(magnitudes), height / 2
    draw.line((20, middle, width - 20, middle), _GUIDE_COLOUR, 3)
    for index, magnitude in enumerate(magnitudes):
        true_y, perturbed_y = (
            middle * (1 - np.clip(0.8 * values.flat[index] / (magnitude or 1), -1, 1))
            for values in (observation, perturbed)
        )
        left, right = 20 + (index + 0.15) * spacing, 20 + (index + 0.85) * spacing
        draw.rectangle((left, min(middle, true_y), right, max(middle, true_y)), BLUE)
        if perturbed_y != true_y:
            draw.line((left, perturbed_y, right, perturbed_y), ORANGE, 6)
    return image
