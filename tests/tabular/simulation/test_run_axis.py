"""`map_over_runs` equals a loop over the runs, and keeps shared values without a run axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_poison.tabular.indexing import lowest, read, write
from jaxrl_poison.tabular.simulation.backends.run_axis import PerRun, map_over_runs

# Equal lengths would hide a misplaced axis from the shape checks, but not from the values.
TABLES = np.float32(np.random.default_rng(0).normal(size=(3, 3, 3)))
FUNCTIONS = {
    "elementwise": lambda table, row: jnp.clip(table[:, :1] * table, read(table, row, 0), row),
    "shapes": lambda table, row: jnp.concatenate([table.T.ravel(), jnp.full(2, table.sum())]),
    "shared index": lambda table, row: write(jnp.ones((3, 3)), read(table, row), row),
    "per-run index": lambda table, row: write(table, read(table, lowest(table, row)[1]), row),
    "gather": lambda table, row: table[:, jnp.stack([row, row + 1])],
    "scatter": lambda table, row: jnp.sort(table.at[row].add(1)),
    "shared loop": lambda table, row: jax.lax.fori_loop(
        0, row + 2, lambda _, carry: (carry[1], carry[0] + table), (jnp.ones((3, 3)),) * 2
    )[0],
    "per-run loop": lambda table, row: jax.lax.while_loop(
        lambda value: value < 9, lambda value: 2 * value, jnp.abs(table).max()
    ),
    "custom derivative": lambda table, row: jax.nn.relu(table),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_result_equals_vmap(name):
    def compute_both(tables, row):
        actual = map_over_runs(FUNCTIONS[name], PerRun(tables), row).array
        return actual, jax.vmap(FUNCTIONS[name], (-1, None), -1)(tables, row)

    assert_allclose(*jax.jit(compute_both)(TABLES, 1), rtol=1e-6)


def test_shared_index_needs_no_scatter_and_shared_values_get_no_axis():
    def update(table, row):
        return write(table, 2 * lowest(table, row)[0], row, 0), row + 1

    traced, (table, row) = jax.make_jaxpr(
        lambda tables, row: map_over_runs(update, PerRun(tables), row), return_shape=True
    )(TABLES, 1)
    assert isinstance(table, PerRun) and row.shape == ()
    assert not any(name in str(traced) for name in ("scatter", "gather", "transpose"))
