import gc
import json
import os
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxrl_poison.cli import main
from jaxrl_poison.sweeps.execution.compilation import clear_executable_cache

MAX_MEMORY_MAPPINGS = 20_000

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "agg")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_configure(config):
    """Gives all workers and subprocesses one compilation cache, which is not the user's."""
    if not hasattr(config, "workerinput"):
        cache_directory = tempfile.TemporaryDirectory()
        config.add_cleanup(cache_directory.cleanup)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache_directory.name)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
        # The tests spend their time compiling, not running.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {flags}"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True, scope="module")
def release_executables():
    """Frees compiled programs before their memory mappings reach the kernel's limit."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > MAX_MEMORY_MAPPINGS:
        clear_executable_cache()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty directory, and returns its JSON, text or error line."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, fails=False):
        code = main([str(argument) for argument in arguments])
        out, error = capsys.readouterr()
        if fails:
            assert code != 0 and out == "" and error.count("\n") == 1, error
            return error
        assert code == 0, error
        return json.loads(out) if "--json" in arguments else out

    return run_command


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    events = []

    def record_event(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
