"""The attribute `settings` follows an explicit schema that covers every built-in part."""

import importlib
import json
import pkgutil

import numpy as np
from support.experiments import Coefficients

import jaxrl_poison as jp
from jaxrl_poison import deep, studies, tabular
from jaxrl_poison.deep.environments.atari import Atari
from jaxrl_poison.deep.recording import AdversarialExample
from jaxrl_poison.sweeps.storage.settings import serialise_settings
from jaxrl_poison.sweeps.storage.settings_schema import SCHEMA, get_schema_name


def find_storable_specs():
    """Returns the exported specs, the studies' configurations and all their built-in subclasses."""
    candidates = [getattr(module, name) for module in (tabular, deep) for name in module.__all__]
    for module in pkgutil.iter_modules(studies.__path__):
        study = importlib.import_module(f"{studies.__name__}.{module.name}")
        candidates.append(getattr(study, "Config", None))
    specs = [cls for cls in candidates if isinstance(cls, type) and issubclass(cls, jp.Spec)]
    specs.append(AdversarialExample)
    for cls in specs:
        specs.extend(child for child in cls.__subclasses__() if get_schema_name(child))
    # A base class that is not exported has no instances, and a private class is never stored.
    return {
        cls
        for cls in specs
        if cls in candidates or not any(map(get_schema_name, cls.__subclasses__()))
        if not cls.__name__.startswith("_")
    }


def test_schema_declares_exactly_the_storable_classes_and_their_fields():
    expected = {get_schema_name(cls): set(cls.field_metadata) for cls in find_storable_specs()}
    expected[get_schema_name(Atari)] = {name for name in vars(Atari("ALE/Pong")) if name[0] != "_"}
    assert {name: set(entry.keys) for name, entry in SCHEMA.items()} == expected


def test_stored_keys_do_not_collide():
    for name, entry in SCHEMA.items():
        assert len({"type", *entry.keys.values()}) == len(entry.keys) + 1, name


def test_renamed_field_has_its_stored_key_in_the_trial_and_the_grid():
    mdp = tabular.reservoir()
    grid = {"mdp.terminates": {"never": np.zeros_like(mdp.terminates)}}
    settings = json.loads(jp.sweep(tabular.Optimum(mdp=mdp), grid).attrs["settings"])
    assert "ends" in settings["trial"]["mdp"] and "terminates" not in settings["trial"]["mdp"]
    assert set(settings["grid"]) == {"mdp.ends", "seed"}
    assert settings["axes"] == [["mdp.ends"], ["seed"]]
    assert settings["labels"] == {"mdp.ends": ["never"]}


def test_user_spec_is_stored_under_its_python_names():
    assert serialise_settings(Coefficients(slope=2.0)) == {"type": "Coefficients", "slope": 2.0}
