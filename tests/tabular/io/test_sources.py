"""DataFrames, compressed CSV and Parquet as sources, and their size limits."""

import gzip
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.model_inputs import TRAJECTORY, get_values, read_text_log

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular.construction import limits


@pytest.mark.parametrize("dtype", [object, "category", "str"])
def test_data_frame_gzip_and_parquet_agree(dtype):
    read_text_log(TRAJECTORY)
    frame = pd.read_csv("log.csv").astype({"state": dtype, "action": dtype, "terminal": bool})
    frame.to_csv("log.csv.gz")
    frame.to_parquet("log.parquet", row_group_size=2)
    pq.write_table(
        pa.Table.from_pandas(frame.astype({"state": "str"})),
        "delta.parquet",
        use_dictionary=False,
        column_encoding={"state": "DELTA_BYTE_ARRAY"},
    )
    sources = frame, frame.set_index(["episode", "step"]), "log.csv.gz", "log.parquet"
    for source in (*sources, "delta.parquet"):
        log = tabular.read_log(source, discount=0.9)
        assert get_values(log) == pytest.approx({"a": 3.7, "b": 3})


def test_data_frame_with_tuples_and_missing_values():
    frame = pd.DataFrame(
        {"s": [(0, 1), (1, 1)], "a": 0.0, "r": [1, 5], "sp": [(1, 1), None], "done": [0.0, 1.0]}
    )
    log = tabular.read_log(frame, discount=0.9, start=(0, 1))
    assert get_values(log) == pytest.approx({"(0, 1)": 5.5, "(1, 1)": 5})
    assert log.mdp.actions == ("0",) and log.mdp.start.tolist() == [1, 0]


def test_oversized_and_corrupted_files_are_refused(monkeypatch):
    def assert_rejected(path, message):
        with pytest.raises(jp.InputError, match=message):
            tabular.read_log(path, discount=0.9)

    frame = pd.DataFrame({"s": ["a" * 100] * 2000, "a": "x", "r": 1.0, "sp": "a" * 100})
    frame.to_csv("log.csv.gz")
    frame.to_parquet("log.parquet")
    delta = {
        "use_dictionary": False,
        "column_encoding": dict.fromkeys(("s", "sp"), "DELTA_BYTE_ARRAY"),
    }
    frame.to_parquet("delta.parquet", **delta)
    frame.assign(s=[[1, 2]] * 2000).to_parquet("nested.parquet")
    assert_rejected("nested.parquet", "column 's' has type list")
    Path("line.csv.gz").write_bytes(gzip.compress(b"," * 2**21))
    assert_rejected("line.csv.gz", "row 1 has over")
    for name, message in (("log.csv.gz", "not valid gzip"), ("log.parquet", "not valid Parquet")):
        Path(f"truncated-{name}").write_bytes(Path(name).read_bytes()[:-20])
        assert_rejected(f"truncated-{name}", message)

    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    assert tabular.read_log("log.parquet", discount=0.9).counts.sum() == 2000
    for name in ("log.csv.gz", "delta.parquet"):
        assert Path(name).stat().st_size < limits.MAX_BYTES
        assert_rejected(name, "uncompressed data exceeds")
    monkeypatch.setattr(limits, "MAX_BYTES", 10**9)
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    for source in (frame, "log.csv.gz", "log.parquet"):
        assert_rejected(source, "limit of 1,000 rows")
