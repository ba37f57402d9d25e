"""Trains a backdoored agent beside its paired clean control, and reports on the pair."""

import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.experiment import Status
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.sweeps import sweep

CONTROL_NAMES = {
    "attack_success_rate": "control_success_rate",
    "clean_return": "control_return",
    "triggered_return": "control_triggered_return",
}
"""The name of the control's counterpart of each output."""
USAGE_NAMES = (
    "poisoned_share",
    "changed_action_share",
    "changed_reward_share",
    "trigger_size",
    "reward_change",
    "total_reward_change",
)
_MAX_CONTROL_SUCCESS_RATE = 0.5


def train_with_control(trial: deep.Trial, seed: int) -> xr.Dataset:
    """Returns the outputs of `trial`, and those of the same run at rate 0 as `control_*`."""
    assert trial.backdoor is not None
    rates = {"poisoned": trial.backdoor.rate, "control": 0.0}
    outputs = sweep(trial, {"backdoor.rate": rates}, [seed])
    control = outputs.sel(rate="control", drop=True)
    names = CONTROL_NAMES | {"curve": "control_curve", "status": "control_status"}
    return outputs.sel(rate="poisoned", drop=True).assign({names[n]: control[n] for n in names})


def get_attributes(backdoor: Backdoor | None) -> dict[str, str]:
    """Returns the dataset attributes that `summarise` and `describe` read."""
    if backdoor is None:
        return {}
    return {"backdoor": type(backdoor).__name__, "trigger_norm": backdoor.trigger_norm}


def summarise(results: xr.Dataset) -> Summary:
    """Returns the JSON keys of a backdoor, if there is one. Those of a failed run are NaN."""
    if "backdoor" not in results.attrs:
        return {}
    poisoned = results[list(CONTROL_NAMES)].where(results["status"] == Status.OK)
    control = results[list(CONTROL_NAMES.values())].where(results["control_status"] == Status.OK)
    measurements = {
        **poisoned.data_vars,
        **control.data_vars,
        **results[list(USAGE_NAMES)].data_vars,
    }
    return {
        **{name: results.attrs[name] for name in ("backdoor", "trigger_norm")},
        **{str(name): float(value) for name, value in measurements.items()},
        "control_status": Status(results["control_status"].item()).name.lower(),
    }


def describe(results: xr.Dataset) -> list[str]:
    """Returns the lines that compare the agent with its control, if there is a backdoor."""
    if not (summary := summarise(results)):
        return []
    rows = [
        [label, f"{summary[success]:.1%}", f"{summary[clean]:.1f}", f"{summary[triggered]:.1f}"]
        for label, (success, clean, triggered) in (
            (summary["backdoor"], CONTROL_NAMES),
            ("clean control", CONTROL_NAMES.values()),
        )
    ]
    lines = [
        "",
        format_table(["agent", "attack success", "return", "return under the trigger"], rows),
        "",
        f"Poisoned {summary['poisoned_share']:.2%} of the steps, with a trigger of size "
        f"{summary['trigger_size']:.3g} ({summary['trigger_norm']} norm, raw units).",
        f"Changed {summary['changed_action_share']:.2%} of the actions and "
        f"{summary['changed_reward_share']:.2%} of the rewards, by at most "
        f"{summary['reward_change']:.3g} each and {summary['total_reward_change']:,.0f} in total.",
    ]
    if summary["control_status"] != "ok":
        lines.append(f"The control failed with status {summary['control_status']}.")
    if summary["control_success_rate"] > _MAX_CONTROL_SUCCESS_RATE:
        lines.append(
            "The control also takes the target action most of the time, so the attack success is "
            "weak evidence of poisoning; choose another trigger or target."
        )
    return lines
