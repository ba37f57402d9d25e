"""Animates episodes side by side, as one WebP image."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image, ImageDraw, ImageFont

from jaxrl_poison.plot.scenes import SCENE_SIZE, select_scene
from jaxrl_poison.plot.style import TEXT_COLOUR

_MAX_FRAMES_PER_PHASE = 80
_FRAME_MILLISECONDS = 70
_LAST_FRAME_MILLISECONDS = 2_000
_HEADER_HEIGHT = 90
_FONT_SIZE = 32


class Episode(NamedTuple):
    """One recorded episode.

    Attributes:
        title: The panel's heading.
        observations: The true raw observation before each step.
        perturbed_observations: What the agent observed instead.
        rewards: The reward of each step.
        is_complete: Whether the episode ended within the recording.
    """

    title: str
    observations: Float[np.ndarray, " steps *shape"]
    perturbed_observations: Float[np.ndarray, " steps *shape"]
    rewards: Float[np.ndarray, " steps"]
    is_complete: bool = True


def render_animation(env_name: str, episodes: Sequence[Episode]) -> tuple[bytes, str]:
    """Renders the episodes in step with each other. One that has ended keeps its last frame.

    Args:
        env_name: The environment's name, which selects the drawing.
        episodes: The episodes, from left to right. Each has at least one step, and is finite.

    Returns:
        The WebP file, and a sentence that explains the pictures.
    """
    observations = np.concatenate([episode.observations for episode in episodes])
    draw_scene, legend = select_scene(env_name, observations)
    font, (width, height) = ImageFont.load_default(_FONT_SIZE), SCENE_SIZE

    def draw_frame(step: int) -> Image.Image:
        frame = Image.new("RGB", (width * len(episodes), _HEADER_HEIGHT + height), "white")
        for column, episode in enumerate(episodes):
            index = min(step, len(episode.rewards) - 1)
            scene = draw_scene(episode.observations[index], episode.perturbed_observations[index])
            frame.paste(scene, (column * width, _HEADER_HEIGHT))
            text = f"{episode.title}\n{_format_progress(episode, index)}"
            ImageDraw.Draw(frame).text((column * width + 20, 6), text, TEXT_COLOUR, font)
        return frame.reduce(2)  # Antialiases the lines.

    steps = select_steps([len(episode.rewards) for episode in episodes])
    durations = [_FRAME_MILLISECONDS] * (len(steps) - 1) + [_LAST_FRAME_MILLISECONDS]
    first_frame, *other_frames = map(draw_frame, steps)
    buffer = io.BytesIO()
    first_frame.save(
        buffer,
        "webp",
        save_all=True,
        append_images=other_frames,
        duration=durations,
        loop=0,
        lossless=True,
        method=1,
        quality=20,
        kmax=0,
    )
    return buffer.getvalue(), legend


def select_steps(lengths: Sequence[int]) -> Int[np.ndarray, " frames"]:
    """Returns the steps to draw. The shortest episode gets as many frames as all later steps."""
    first_end, last_end = min(lengths) - 1, max(lengths) - 1
    phases = np.linspace((0, first_end), (first_end, last_end), _MAX_FRAMES_PER_PHASE)
    return np.unique(phases.round().astype(int))


def _format_progress(episode: Episode, index: int) -> str:
    text = f"step {index + 1}, return {episode.rewards[: index + 1].sum():.1f}"
    if index + 1 < len(episode.rewards):
        return text
    return f"{text}: {'ended' if episode.is_complete else 'end of recording'}"
