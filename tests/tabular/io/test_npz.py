"""Models from .npz archives."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.model_inputs import ARRAYS, load_npz

import jaxrl_poison as jp
from jaxrl_poison import tabular


def test_npz_bytes_labels_are_text():
    mdp = load_npz(
        **ARRAYS | {"layout": b"sas"}, states=[b"a", b"b", b"c"], terminal=b"c", start=b"b"
    )
    assert mdp.states == ("a", "b", "c") and mdp.terminal.tolist() == [False, False, True]
    assert mdp.start.tolist() == [0, 1, 0]


def test_corrupted_npz_is_refused_or_intact():
    np.savez_compressed("model.npz", **ARRAYS)
    content = Path("model.npz").read_bytes()
    for index in range(0, len(content), 3):
        corrupted = content[:index] + bytes([content[index] ^ 0x5A]) + content[index + 1 :]
        for variant in (corrupted, content[:index]):
            Path("model.npz").write_bytes(variant)
            try:
                mdp = tabular.load_model("model.npz")
            except jp.InputError:
                continue
            assert_allclose(mdp.probability, 1 / 3)


def test_oversized_npz_is_rejected_from_its_headers():
    np.savez("model.npz", layout="sas", cost=np.zeros(3))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (10_000, 4, 10_000)}
    )
    with zipfile.ZipFile("model.npz", "a") as archive:
        archive.writestr("p.npy", header.getvalue())
    with pytest.raises(jp.InputError, match=r"expand to 3\.2 GB"):
        tabular.load_model("model.npz", discount=0.9)
