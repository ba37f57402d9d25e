"""A cached executable is reused only for the same program, and the cache is bounded."""

import functools
import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps.execution import compilation


class FieldReader(jp.Experiment):
    """Outputs the field `FIELD_NAME`, so that the other field is an unused argument."""

    first: np.ndarray = jp.field(default=2.0, dtype=float)
    second: np.ndarray = jp.field(default=3.0, dtype=float)
    FIELD_NAME = "first"

    def run(self, key):
        return {"y": jnp.sum(getattr(self, self.FIELD_NAME))}


def test_edit_that_reads_another_field_is_detected(tmp_path, monkeypatch):
    assert jp.sweep(FieldReader(), out=tmp_path)["y"] == 2
    monkeypatch.setattr(FieldReader, "FIELD_NAME", "second")
    assert jp.sweep(FieldReader())["y"] == 3
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(FieldReader(), out=tmp_path)


def test_unused_field_may_change_shape():
    for length in (2, 3):
        assert jp.sweep(FieldReader(second=np.ones(length)))["y"] == 2


def test_builtin_and_user_programs_share_one_bounded_cache(monkeypatch):
    executables, compile_lowered = [], compilation._compile_lowered

    def compile_and_record(lowered):
        executable = compile_lowered(lowered)
        executables.append(weakref.ref(executable))
        return executable

    def get_liveness():
        gc.collect()
        return [reference() is not None for reference in executables]

    cache = functools.lru_cache(maxsize=1)(compilation._get_cache_entry.__wrapped__)
    monkeypatch.setattr(compilation, "_get_cache_entry", cache)
    monkeypatch.setattr(compilation, "_compile_lowered", compile_and_record)
    jp.sweep(tabular.Optimum(mdp=tabular.reservoir()))
    jp.sweep(FieldReader())
    assert get_liveness() == [False, True]
    compilation.clear_executable_cache()
    assert get_liveness() == [False, False]
