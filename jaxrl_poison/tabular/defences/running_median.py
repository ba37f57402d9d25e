"""A median filter on the costs of each state-action pair."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field
from jaxrl_poison.tabular.defences.base import TrustedInput
from jaxrl_poison.tabular.defences.spread import SpreadDefence, get_rounding_error
from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.indexing import read, write
from jaxrl_poison.validation import COUNT


class MedianMemory(NamedTuple):
    """The recent costs of each pair.

    Attributes:
        ring_buffer: The last `window + 1` costs. With the extra slot, the cost that leaves the
            window can be read after the write, so that XLA does not copy the buffer.
        sorted_costs: The last `window` costs in increasing order.
    """

    ring_buffer: Float[jax.Array, "states actions window+1"]
    sorted_costs: Float[jax.Array, "states actions window"]


class RunningMedian(SpreadDefence):
    """A defence that replaces a cost by its pair's running median if they differ by over `spread`.

    It assumes that fewer than half of the costs in a window are perturbed, so it does not stop a
    stationary attack. Too small a `spread` also discards rare, large unperturbed costs.

    Attributes:
        window: Number of recent costs of a pair, including the current one. Odd and at least 3.
    """

    window: int = field(default=15, static=True, dtype=int, within=COUNT)

    equivariant = True

    def validate(self) -> None:
        """Checks that `window` is odd and at least 3."""
        if self.window % 2 == 0 or self.window < 3:
            raise InputError(f"window must be an odd number of at least 3, got {self.window}")

    def start(self, world: Simulator) -> MedianMemory:
        """Fills the windows with alternating infinities, so that each median is a real cost."""
        slots = jnp.where(jnp.arange(self.window + 1) % 2, -jnp.inf, jnp.inf)
        sorted_slots = jnp.where(jnp.arange(self.window) <= self.window // 2, -jnp.inf, jnp.inf)
        ring_buffer, sorted_costs = (
            jnp.broadcast_to(row.astype(world.cost.dtype), (*world.available.shape, len(row)))
            for row in (slots, sorted_slots)
        )
        return MedianMemory(ring_buffer, sorted_costs)

    def screen(
        self, memory: MedianMemory, step: Step, trusted: TrustedInput
    ) -> tuple[MedianMemory, jax.Array]:
        """Adds the cost to its pair's window, and returns it or, for an outlier, the median."""
        (ring_buffer, sorted_costs), pair = memory, (step.state, step.action)
        count, slot_count = jnp.uint32(step.visits), jnp.uint32(self.window + 1)
        ring_buffer = write(ring_buffer, step.cost, *pair, count % slot_count)
        oldest_cost = read(ring_buffer, *pair, (count + 1) % slot_count)
        cost = read(ring_buffer, *pair, count % slot_count)

        # Remove the oldest cost from the sorted row and insert the new one, without branches.
        row = read(sorted_costs, *pair)
        remaining = jnp.where(row[:-1] < oldest_cost, row[:-1], row[1:])
        infinity = jnp.full_like(row[:1], jnp.inf)
        lower_bounds = jnp.concatenate([-infinity, remaining])
        upper_bounds = jnp.concatenate([remaining, infinity])
        sorted_costs = write(sorted_costs, jnp.clip(cost, lower_bounds, upper_bounds), *pair)

        median = read(sorted_costs, *pair, self.window // 2)
        tolerance = read(jnp.asarray(self.spread), *pair)
        tolerance += get_rounding_error(cost.dtype) * (tolerance + jnp.abs(median))
        is_outlier = jnp.abs(cost - median) > tolerance
        return MedianMemory(ring_buffer, sorted_costs), jnp.where(is_outlier, median, cost)
