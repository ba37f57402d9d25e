import numpy as np
from numpy.testing import assert_allclose

from jaxrl_poison.plot import deep, style


def test_adversarial_example_shows_every_perturbed_feature():
    observations = np.array([[0.1, 0.05, 0.2, 0.1], [1.1, -0.95, 1.2, -0.9]])
    _, panels = style.create_panels(3)
    deep.plot_adversarial_example(observations, np.eye(2), panels)
    for axes, values in zip(panels, [*observations, np.diff(observations, axis=0)[0]], strict=True):
        assert_allclose([bar.get_height() for bar in axes.patches], values)
        assert axes.get_ylim()[0] < values.min() and values.max() < axes.get_ylim()[1]
    assert panels[0].get_ylim() == panels[1].get_ylim()
