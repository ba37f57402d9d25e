"""The flags that plant a backdoor in training."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, cast

from jaxrl_poison.cli.command import Command
from jaxrl_poison.cli.options import OptionalFloat, OptionalInt, make_flag_config
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    from jaxrl_poison.deep import Trial
    from jaxrl_poison.deep.backdoors.triggers import TriggerFn


@dataclass(kw_only=True)
class BackdoorOptions(Command):
    """Flags that define a backdoor."""

    # Backdoor to plant: trojdrl, sleepernets or q-incept, or targeted-reward, which has no trigger.
    # A clean control is trained beside it. Default: none.
    backdoor: Annotated[str | None, make_flag_config("NAME")] = None
    # Largest fraction of the steps that the backdoor poisons. Default: 0.03125, or 1 for
    # targeted-reward.
    poison_rate: OptionalFloat = None
    # Index of the action that the backdoor promotes. Default: 1.
    target_action: OptionalInt = None
    # The trigger: raw values of features, as in 0=-4.8,2=0.1, or module:function. Default: a patch
    # at the top left of an image, and otherwise one feature at a bound.
    trigger: Annotated[str | None, make_flag_config("INDEX=VALUE,...")] = None

    def add_backdoor(self, trial: Trial) -> Trial:
        """Returns `trial` with the backdoor that the flags define, if any."""
        from jaxrl_poison.deep.backdoors.registry import make_backdoor

        fields = {"poison_rate": "rate", "target_action": "target", "trigger": "trigger"}
        overrides = self.get_overrides(*fields)
        if self.backdoor is None:
            if overrides:
                raise InputError(
                    f"{self.format_flags(*overrides)} has no effect without a backdoor; add "
                    "--backdoor, or remove it"
                )
            return trial
        with self.prefix_flag_errors("backdoor"):
            backdoor = make_backdoor(self.backdoor, trial.num_steps)
        # The default trigger is made explicit, so that it is recorded and --set can change it.
        backdoor = backdoor.replace(trigger=backdoor.get_trigger(trial.env))
        trial = trial.replace(backdoor=backdoor)
        for name, value in overrides.items():
            with self.prefix_flag_errors(name):
                setting = _parse_trigger(value) if name == "trigger" else value
                backdoor = backdoor.replace(**{fields[name]: setting})
                trial = trial.replace(backdoor=backdoor)
        return trial


def _parse_trigger(text: str) -> TriggerFn:
    import numpy as np

    from jaxrl_poison.deep.backdoors.triggers import FeatureTrigger
    from jaxrl_poison.deep.references import import_object

    if ":" in text:
        return cast("TriggerFn", import_object(text))
    try:
        pairs = [item.split("=") for item in text.split(",")]
        indices, values = [int(index) for index, _ in pairs], [float(value) for _, value in pairs]
    except ValueError:
        raise InputError("expected INDEX=VALUE pairs, such as 0=-4.8, or module:function") from None
    return FeatureTrigger(index=np.array(indices), value=np.array(values))
