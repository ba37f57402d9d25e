"""Models from CSV files, Parquet files and DataFrames."""

from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.model_inputs import ARRAYS, COST_HEADER, HEADER, load_csv, load_npz

import jaxrl_poison as jp
from jaxrl_poison import tabular

PUMP = COST_HEADER + "NA,run,NA,0.75,1\nNA,run,café,0.25,2.5\ncafé,run,café,1,9\ncafé,fix,NA,1,4\n"


@pytest.mark.parametrize(
    "text",
    [
        PUMP,
        "\ufeff" + PUMP.replace("\n", "\r\n"),
        PUMP.replace(",", ";").replace(".", ","),
        PUMP.replace(",", "\t"),
        PUMP.replace(",", " , ").replace("\n", "\n,,,,\n\n"),
        "Pump, as of May\n\n"
        + PUMP.replace(COST_HEADER, '"State","ACTION","Next State",Probability,Cost\n'),
        "".join(f"{n - 1 if n else ''},{row}\n" for n, row in enumerate(PUMP.splitlines())),
        PUMP.replace("state,action,next_state", "idstatefrom,idaction,idstateto"),
    ],
)
def test_csv_dialects_load_the_same_model(text):
    mdp = load_csv(text, discount=0.5)
    assert (mdp.states, mdp.actions) == (("NA", "café"), ("run", "fix"))
    assert mdp.available.tolist() == [[True, False], [True, True]]
    # V = 1.375 + 0.375 V + 0.125 W and W = 4 + V / 2.
    assert_allclose(tabular.solve(mdp).values, [10 / 3, 17 / 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PUMP.replace("0.75", "0.7"), r"row 2 \(state 'NA', action 'run'\).* sum to 0.95; make"),
        (PUMP.replace("fix,NA", "fix,na"), "row 5 .* 'na' has no actions.* declare that state"),
        (PUMP.replace("0.75", "1.25").replace("0.25", "-0.25"), "row 3 .* is negative; give"),
        (PUMP.replace(",9", ","), "row 4: the cost is missing"),
        (PUMP.replace(",9", ",nan"), "row 4 .* the cost is nan"),
        (PUMP.replace(",9", ",$9"), r"row 4: the cost '\$9' is not a plain number"),
        (PUMP.replace(",9", ',"9,000"'), "row 4: .* decimals or thousands"),
        (PUMP.replace("2.5", "2,5"), "row 3 has 6 cells under 5 headings"),
        (PUMP.replace("café,fix", ",fix"), "row 5: the state is empty"),
        (PUMP.replace("probability", "odds"), "no column 'probability'"),
        (PUMP.replace("cost", "price"), "either a cost or a reward"),
        (PUMP.encode("latin-1"), "not UTF-8"),
        (COST_HEADER, "no rows"),
        ("", "no column 'state'"),
    ],
)
def test_csv_error_names_file_row_and_remedy(text, message):
    with pytest.raises(jp.InputError, match=rf"model\.csv: .*{message}"):
        load_csv(text)


@pytest.mark.parametrize("discount", [None, 1, -0.1, float("nan")])
def test_missing_or_invalid_discount_is_rejected(discount):
    with pytest.raises(jp.InputError, match=r"model\.csv: .*discount"):
        load_csv(PUMP, discount=discount)


def test_mistyped_state_needs_confirmation():
    text = HEADER + "idle,wait,idle,1,0\nIDLE,run,idle,1,1\n"
    with pytest.raises(jp.InputError, match="'IDLE' is never entered, and nearly duplicates"):
        load_csv(text)
    assert load_csv(text, keep_similar_labels=True).states == ("idle", "IDLE")
    assert load_csv(text + "idle,run,IDLE,1,0\n").states == ("idle", "IDLE")


def test_table_with_several_models_is_rejected():
    header = "idstatefrom,idaction,idstateto,idoutcome,probability,reward\n"
    assert load_csv(header + "0,0,0,0,1,1\n").shape == (1, 1)
    with pytest.raises(jp.InputError, match="'idoutcome' identifies 2 models"):
        load_csv(header + "0,0,0,0,1,1\n0,1,0,1,1,3\n")


def test_model_from_mapped_columns_data_frame_gzip_and_parquet():
    rows = {"src": [0, 1], "move": "x", "dst": [1.0, 0.0], "pr": 1, "gain": [1, 2], "reward": 9}
    frame = pd.DataFrame(rows)
    frame.to_csv("model.csv.gz")
    frame.to_parquet("model.parquet")
    names = ("state", "action", "next_state", "probability", "reward")
    columns = dict(zip(names, rows, strict=False))
    for source in (frame, "model.csv.gz", Path("model.parquet")):
        mdp = tabular.load_model(source, discount=0.5, columns=columns)
        assert mdp.states == ("0", "1")
        assert_allclose(tabular.solve(mdp).values, [8 / 3, 10 / 3])
    renamed = load_npz(
        {"columns": {"p": "P"}}, P=ARRAYS["p"], cost=[1, 2, 3], layout="sas", discount=0
    )
    assert renamed.mean_payoff[:, 0].tolist() == [1, 2, 3]
