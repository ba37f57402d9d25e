"""The command line's cache of compiled programs has no corrupt entries and a size limit."""

import os
import subprocess
import sys

import numpy as np
from jax._src.compilation_cache import compress_executable

from jaxrl_poison._runtime.compilation_cache import prune_cache

SCRIPT = """
import pathlib, sys, jax
from jaxrl_poison._runtime.compilation_cache import enable_compilation_cache
enable_compilation_cache(pathlib.Path(sys.argv[1]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
"""


def write_entry(directory, name, access_time=0):
    path = directory / f"{name}-cache"
    path.write_bytes(compress_executable(np.random.default_rng(0).bytes(1000)))
    os.utime(path, (access_time, path.stat().st_mtime))
    return path


def test_truncated_entry_is_recompiled_without_a_warning(tmp_path):
    environment = dict(os.environ)
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, tmp_path / "cache"]
    subprocess.run(command, env=environment, check=True)
    (entry,) = (tmp_path / "cache").glob("*-cache")
    prune_cache(entry.parent)
    entry.write_bytes(entry.read_bytes()[:100])
    subprocess.run(command, env=environment, check=True)
    assert entry.stat().st_size > 100


def test_only_corrupt_entries_are_deleted(tmp_path):
    write_entry(tmp_path, "valid")
    (tmp_path / "empty-cache").touch()
    (tmp_path / "notes.txt").touch()
    prune_cache(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {".verified", "valid-cache", "notes.txt"}


def test_least_recently_used_entries_are_evicted(tmp_path):
    paths = [write_entry(tmp_path, name, time) for name, time in (("a", 20), ("b", 10), ("c", 30))]
    prune_cache(tmp_path, max_bytes=2500)
    assert [path.exists() for path in paths] == [True, False, True]
