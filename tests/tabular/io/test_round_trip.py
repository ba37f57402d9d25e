"""A written model loads unchanged after a spreadsheet, R or pandas saves it in another dialect."""

import csv
import io

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference_learners

from jaxrl_poison import tabular

SPECIAL_LABELS = [
    "NA",
    "nan",
    "None",
    "007",
    "7",
    "7.0",
    "1e3",
    "-1",
    "TRUE",
    "été",
    "状态",
    "state",
]
SPECIAL_LABELS += ["=1+1", "'=x", "@a", "<b>", "a,b", "a;b", 'say "hi"', "two words", "a|b", "#1"]


def make_label_strategy(count):
    return st.lists(st.sampled_from(SPECIAL_LABELS), min_size=count, max_size=count, unique=True)


DIALECTS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t"),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
VARIATIONS = st.sets(
    st.sampled_from(
        ["bom", "title_case", "index", "blank_rows", "title", "decimal_comma", "reversed"]
    )
)


def reformat_csv(text, dialect, variations):
    header, *rows = csv.reader(io.StringIO(text))
    if "decimal_comma" in variations:
        rows = [row[:3] + [cell.replace(".", ",") for cell in row[3:]] for row in rows]
    table = [
        [name.title().replace("_", " ") for name in header]
        if "title_case" in variations
        else header
    ]
    table = [row[::-1] if "reversed" in variations else row for row in table + rows]
    if "index" in variations:
        table = [[number or "", *row] for number, row in enumerate(table)]
    if "blank_rows" in variations:
        table[2:2] = [[], [""] * len(table[0])]
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([["Pumps, 2026"]] * ("title" in variations) + table)
    return output.getvalue().encode("utf-8-sig" if "bom" in variations else "utf-8")


@settings(max_examples=200)
@given(make_label_strategy(4), make_label_strategy(2), st.integers(0, 99), DIALECTS, VARIATIONS)
def test_model_round_trips_through_csv_dialects(
    tmp_path_factory, states, actions, seed, dialect, variations
):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("model") / "model.csv"
    p, reward = rng.dirichlet(np.ones(4), (4, 2)), 1e4 * rng.normal(size=(4, 2))
    labels = {"states": states, "actions": actions}
    tabular.write_csv(
        tabular.MDP.from_arrays(p, reward=reward, discount=0.9, layout="sas", **labels), path
    )
    path.write_bytes(reformat_csv(path.read_text("utf-8"), dialect, variations))

    loaded = tabular.load_model(path, discount=0.9)
    assert (sorted(loaded.states), sorted(loaded.actions)) == (sorted(states), sorted(actions))
    rows, columns = [*map(loaded.get_state_index, states)], [*map(loaded.get_action_index, actions)]
    loaded_p, loaded_reward = reference_learners.get_dense_arrays(loaded)
    assert_allclose(loaded_p[np.ix_(rows, columns, rows)], p, rtol=1e-12)
    assert_allclose(loaded_reward[np.ix_(rows, columns)], reward, rtol=1e-12)
