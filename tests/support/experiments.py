"""Small experiments with closed-form outputs, and helpers to interrupt their sweeps."""

import jax
import jax.numpy as jnp
import pytest

import jaxrl_poison as jp
from jaxrl_poison.experiment import Plan
from jaxrl_poison.sweeps.execution.single_call import ChunkScheduler


class Coefficients(jp.Spec):
    slope: float = 1.0


class AffineExperiment(jp.Experiment):
    """Outputs `y = slope * x + offset` for x in `range(length)`, and one uniform sample."""

    coefficients: Coefficients = Coefficients()
    offset: float = 0.0
    length: int = jp.field(default=2, static=True)

    def run(self, key):
        y = self.coefficients.slope * jnp.arange(self.length) + self.offset
        return {"y": y, "noise": jax.random.uniform(key)}

    def dims(self):
        return {"y": ("x",)}

    def plan(self, varying, wide):
        return Plan(shared_fields=("offset",), max_shared_runs=3, vmap_size=2)


class ConstantExperiment(jp.Experiment):
    """Outputs `y`, which is `length` copies of `value`."""

    value: float = 1.0
    length: int = jp.field(default=300, static=True)

    def run(self, key):
        return {"y": jnp.full(self.length, self.value)}


def record_chunks(monkeypatch: pytest.MonkeyPatch, interrupt_at: int | None = None) -> list[int]:
    """Returns a live list of the started chunks. Chunk `interrupt_at` is interrupted once."""
    started_chunks, run_job = [], ChunkScheduler._run_job

    def record_and_run(scheduler, chunk_index, pool):
        started_chunks.append(chunk_index)
        if chunk_index == interrupt_at and started_chunks.count(chunk_index) == 1:
            raise KeyboardInterrupt
        run_job(scheduler, chunk_index, pool)

    monkeypatch.setattr(ChunkScheduler, "_run_job", record_and_run)
    return started_chunks
