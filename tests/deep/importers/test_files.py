import base64
import contextlib
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agent_files import (
    dump,
    encode_call,
    encode_tensor,
    make_linear_layers,
    make_sb3_file,
    make_torch_file,
    make_vec_normalize_file,
    make_zip,
)

from jaxrl_poison.deep.importers import files
from jaxrl_poison.deep.importers.loading import import_policy
from jaxrl_poison.deep.importers.normalisation import read_normalisation
from jaxrl_poison.deep.importers.pickles import convert_to_array, parse_pickle
from jaxrl_poison.deep.importers.torch_files import read_state_dicts
from jaxrl_poison.errors import InputError

TENSORS = make_linear_layers(["q_net.q_net.0"], (4, 2))
LEGACY_FILE = make_torch_file(TENSORS, is_legacy=True)


def test_no_file_runs_code(write_file, cartpole, tmp_path):
    marker = tmp_path / "marker"
    call = encode_call("os", "mkdir", str(marker))
    pickle.loads(dump(call))
    marker.rmdir()

    with pytest.raises(InputError, match=r"'os\.mkdir'"):
        import_policy(write_file("a.pt", make_zip({"a/data.pkl": dump(call)})), cartpole)
    with pytest.raises(InputError, match="not a VecNormalize"):
        read_normalisation(write_file("a.bin", dump(call)))
    assert read_normalisation(write_file("b.bin", make_vec_normalize_file([0], [1], venv=call)))
    write_file("config.yml", f"!!python/object/apply:os.mkdir ['{marker}']".encode())
    entry = {":serialized:": base64.b64encode(dump(call)).decode()}
    content = make_sb3_file("dqn", TENSORS, _last_obs=entry, _last_original_obs=entry)
    assert import_policy(write_file("agent.zip", content), cartpole).output_kind == "q"
    assert not marker.exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "array", [np.arange(6.0).reshape(2, 3).T, np.array([1, 2], ">f4"), np.float32(3)]
)
def test_pickled_arrays_are_parsed(array, protocol):
    parsed = convert_to_array(parse_pickle(io.BytesIO(pickle.dumps(array, protocol))))
    np.testing.assert_array_equal(parsed, array)


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "message"),
    [
        ((5,), (1,), 0, "corrupt"),
        ((2,), (1,), 3, "corrupt"),
        ((2,), (-1,), 0, "corrupt"),
        ((2,), (1,), -1, "corrupt"),
        ((2**20, 2**20), (0, 0), 0, "limit is 512 MiB"),
    ],
)
def test_tensors_outside_their_storage_raise(shape, strides, offset, message):
    root = dump({"weight": encode_tensor("0", shape, strides, offset)})
    with pytest.raises(InputError, match=message):
        read_state_dicts(make_zip({"a/data.pkl": root, "a/data/0": bytes(16)}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("agent.zip", make_sb3_file("dqn", TENSORS)[:-30], "truncated"),
        ("agent.zip", make_zip({"policy.pth": LEGACY_FILE}), "truncated"),
        ("agent.zip", make_zip({"inner/policy.pth": b""}), "no policy.pth"),
        ("agent.zip", make_zip({"policy.pth": bytes(2**21)}), "decompressed archive has 2 MiB"),
        ("agent.zip", bytes(2**21), "the file has 2 MiB"),
        ("agent.zip", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("agent.zip", b"", "unknown format"),
        ("agent.onnx", b"", "not an ONNX model"),
        ("agent.onnx", b"\x08\x08\x3a\x7f", "not an ONNX model"),
        ("agent.pt", LEGACY_FILE[:-1], "truncated"),
        ("agent.pt", LEGACY_FILE, "not those of CleanRL"),
        ("agent.pt", make_zip({"a/data.pkl": dump({"args": {}})}), "'args' is not a tensor"),
        ("agent.pt", make_zip({"a/data.pkl": b"", "a/constants.pkl": b""}), "TorchScript"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_raise(write_file, cartpole, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match=message):
        import_policy(write_file(name, content), cartpole)


@settings(max_examples=400)
@given(st.integers(0, len(LEGACY_FILE) - 1), st.binary(min_size=1, max_size=2))
def test_corruption_raises_only_input_errors(index, replacement):
    with contextlib.suppress(InputError):
        state_dicts = read_state_dicts(LEGACY_FILE[:index] + replacement + LEGACY_FILE[index + 1 :])
        assert all(array.dtype == np.float32 for item in state_dicts for array in item.values())
