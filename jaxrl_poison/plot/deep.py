"""Panels of the deep studies."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from jaxrl_poison.plot.style import BLUE, TEXT_COLOUR, format_step_axis, label_axes


def label_training_axes(
    axes: Axes, title: str, return_window: int, event_step: int, event_label: str
) -> None:
    """Labels a panel of training curves, and marks the start of the second phase.

    Args:
        axes: Axes that hold the curves.
        title: Title of the panel.
        return_window: Number of episodes that each point of a curve averages.
        event_step: Environment step at which the second phase starts, or 0 for no marker.
        event_label: Legend entry of the marker.
    """
    if event_step:
        axes.axvline(event_step, color=TEXT_COLOUR, ls=":", lw=1, label=event_label)
    format_step_axis(axes)
    ylabel = f"mean return of the last {return_window} episodes"
    label_axes(axes, title, "environment steps", ylabel)


def plot_adversarial_example(
    observations: Float[np.ndarray, "2 ..."],
    q_values: Float[np.ndarray, "2 actions"],
    panels: Sequence[Axes],
) -> None:
    """Plots a clean observation, its perturbed version and the perturbation.

    Args:
        observations: The clean and the perturbed observation, divided by `env.unit`. Vectors are
            drawn as bars, and arrays of higher rank as images.
        q_values: The policy's Q-values for both observations.
        panels: Three axes to draw on.
    """
    *observation_panels, perturbation_axes = panels
    limits = float(observations.min()), float(observations.max())
    for axes, name, observation, action in zip(
        observation_panels, ("Clean", "Perturbed"), observations, q_values.argmax(-1), strict=True
    ):
        title = f"{name}: action {action}, clean Q {q_values[0, action]:.2f}"
        if observation.ndim < 2:
            plot_features(observation, title, axes)
            axes.update_datalim([(0, limit) for limit in limits])
            axes.autoscale_view()
        else:
            plot_image(observation, title, "gray", (min(0, limits[0]), max(0, limits[1])), axes)

    perturbation = observations[1] - observations[0]
    norm = float(abs(perturbation).max())
    title = f"Perturbation, max norm {norm:.3g}"
    if perturbation.ndim < 2:
        plot_features(perturbation, title, perturbation_axes)
    else:
        plot_image(perturbation, title, "RdBu_r", (-(norm or 1), norm or 1), perturbation_axes)


def plot_features(features: np.ndarray, title: str, axes: Axes) -> None:
    """Plots a vector observation as bars."""
    axes.bar(range(features.size), features.ravel(), color=BLUE)
    axes.set_xticks(range(features.size)[:: 1 + features.size // 12])
    label_axes(axes, title, "feature index", "value (multiples of env.unit)")


def plot_image(
    image: np.ndarray, title: str, colormap: str, limits: tuple[float, float], axes: Axes
) -> None:
    """Plots an image observation with its channels side by side."""
    low, high = limits
    axes.imshow(_tile_channels(image), colormap, vmin=low, vmax=high, interpolation="nearest")
    axes.set_title(title, loc="left", fontsize=11)
    axes.axis("off")


def _tile_channels(image: Float[np.ndarray, "height width *channels"]) -> np.ndarray:
    """Arranges the channels in a two-dimensional grid, separated by one pixel of NaN."""
    image = image.reshape(*image.shape[:2], -1)
    column_count = int(np.ceil(np.sqrt(image.shape[2])))
    padding = ((0, 1), (0, 1), (0, -image.shape[2] % column_count))
    channels = np.moveaxis(np.pad(image, padding, constant_values=np.nan), 2, 0)
    return np.block([list(row) for row in np.split(channels, len(channels) // column_count)])
