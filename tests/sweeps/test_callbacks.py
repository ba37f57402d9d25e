"""A callback receives each run's metrics during training."""

import struct

import jax.numpy as jnp
import pytest
from support.experiments import AffineExperiment
from tensorboardX.proto.event_pb2 import Event

import jaxrl_poison as jp
from jaxrl_poison.experiment import ResumableExperiment
from jaxrl_poison.sweeps import tensorboard


class Counter(ResumableExperiment):
    """Adds 1 in each of the first 20 ticks, and then `increment`."""

    increment: float = 1.0
    num_ticks, steps_per_tick = 50, 4

    def init_state(self, key):
        return jnp.float32(0)

    def run_steps(self, key, carry, start, stop):
        return jnp.minimum(stop, 20) + self.increment * jnp.maximum(stop - 20, 0)

    def compute_outputs(self, key, carry):
        return {"total": carry}

    def get_progress_metrics(self, carry):
        return {"total": carry}

    def get_shared_prefix(self):
        return Counter(), 20


def read_scalars(directory):
    scalars = []
    for path in sorted(directory.iterdir()):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            scalars += [(event.step, value.simple_value) for value in event.summary.value]
    return scalars


@pytest.mark.parametrize("layout", ["cores", "wide"])
def test_every_run_reports_its_own_metrics_and_its_shared_prefix(layout):
    events = []
    jp.sweep(Counter(), {"increment": [2, 3]}, seeds=[5, 6], layout=layout, callback=events.append)
    for increment, seed in [(2, 5), (2, 6), (3, 5), (3, 6)]:
        labels = {"increment": increment, "seed": seed}
        totals = {event.step: event.metrics["total"] for event in events if event.labels == labels}
        assert list(totals) == sorted(totals)
        assert (totals[80], totals[200]) == (20, 20 + 30 * increment)


def test_tensorboard_writer_logs_each_run_inside_its_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "MAX_OPEN_WRITERS", 1)
    with jp.TensorBoardWriter(tmp_path / "logs") as writer:
        jp.sweep(Counter(), {"increment": {"../../a": 2, "b": 3}}, layout="wide", callback=writer)
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]
    scalars = read_scalars(tmp_path / "logs" / "increment=..%2F..%2Fa" / "seed=0")
    assert (80, 20) in scalars and scalars[-1] == (200, 80)


def test_callback_is_refused_where_it_would_never_be_called():
    with pytest.raises(jp.InputError, match="AffineExperiment runs in one call"):
        jp.sweep(AffineExperiment(), callback=print)
