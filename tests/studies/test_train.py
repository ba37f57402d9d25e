import numpy as np
import xarray as xr
from support.study_results import (
    ATTRIBUTES,
    parse_numbers,
)

from jaxrl_poison.studies import train


def test_train_summary():
    values = {"clean_return": 41.26, "attacked_share": 0.4, "flip_rate": 0.07, "spent": 0.3}
    curve = xr.DataArray([5, 20.5], {"step": [1000, 2000]})
    results = xr.Dataset(
        {**values, "episodes": 57, "curve": curve, "status": 0},
        attrs={**ATTRIBUTES, "episodes_tested": 64},
    )
    text = train.describe(results)
    assert parse_numbers(text, "Toy") == [2000, 57]
    assert parse_numbers(text, "Training return") == [57, 20.5]
    assert parse_numbers(text, "Clean return") == [64, 41.3]
    assert parse_numbers(text, "While active") == [40, 0.3, 7]
    failed = train.summarise(results.assign(status=1))
    assert np.isnan([failed["clean_return"], failed["training_return"]]).all()
    assert "status diverged" in train.describe(results.assign(status=1))
