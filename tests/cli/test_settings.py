"""`--set` and `--config` change any setting, and `settings.toml` repeats a run."""

import json
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tyro

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.cli import COMMANDS
from jaxrl_poison.cli.settings import format_settings, resolve_settings
from jaxrl_poison.studies import deep_arena, tabular_arena, theorems, train
from jaxrl_poison.sweeps.storage.settings import serialise_settings

TRAINING = train.Config(trial=deep.Trial(env="CartPole-v1", agent=deep.DQN(), num_steps=1000))


def resolve_arguments(*arguments, config=TRAINING, command=("train", "CartPole-v1")):
    options = tyro.cli(COMMANDS[command[0]], args=[*command[1:], *map(str, arguments)])
    return resolve_settings(config, options)


def test_set_changes_nested_settings_and_takes_precedence_over_the_file(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text("\ufeffseed = 3\r\n[agent]\r\nstep_size = 0.5\r\nhidden = [8]\r\n", "utf-8")
    assignments = (
        "agent.step_size=1e-3 agent.double=False agent.exploration=noisy defence.type=Radial "
        "defence.budget=0.1 env.params.max_steps_in_episode=50"
    )
    arguments = [item for text in assignments.split() for item in ("--set", text)]
    config = resolve_arguments("--config", path, *arguments)
    agent, defence = config.trial.agent, config.trial.defence
    assert (config.seed, agent.hidden, agent.step_size) == (3, (8,), 1e-3)
    assert (agent.double, agent.exploration) == (False, "noisy")
    assert isinstance(defence, deep.Radial) and defence.budget == 0.1
    assert config.trial.env.time_limit == 50


@pytest.mark.parametrize(
    ("base", "changed"),
    [
        (
            TRAINING,
            TRAINING.replace(
                seed=4,
                trial=TRAINING.trial.replace(
                    agent=deep.DQN(hidden=(3, 5)),
                    attack=deep.PGD(budget=0.1, steps=3),
                    defence=deep.SADQN(budget=0.2),
                    env=deep.environment("CartPole-v1", unit=2.0),
                ),
            ),
        ),
        (deep_arena.configure(False, None), deep_arena.configure(True, 3, "Acrobot-v1")),
        (tabular_arena.configure(False, None), tabular_arena.configure(True, 3)),
        (theorems.configure(False, None), theorems.configure(True, 2)),
    ],
)
def test_resolved_settings_restore_a_config_from_the_defaults(base, changed, tmp_path):
    (tmp_path / "settings.toml").write_bytes(format_settings(changed))
    restored = resolve_arguments(
        "--config", tmp_path / "settings.toml", config=base, command=("study", "arena")
    )
    assert json.dumps(serialise_settings(restored)) == json.dumps(serialise_settings(changed))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("agent.lr=1", r"no setting 'agent.lr'; the valid names are .*'agent.step_size'"),
        ("steps=1", r"no setting 'steps'; the valid names are .*'num_steps'"),
        ("agent.step_size", "expected PATH=VALUE"),
        ("agent.step_size=fast", "agent: step_size must be"),
        ("agent.step_size.x=1", "has no nested settings"),
        ("agent=ppo", r"set one of 'agent.type'"),
        ("attack.type=Popen", r"attack.type must be one of .*'FGSM'"),
        ("attack.type=FGSM", "no default for 'attack.budget'"),
        ("env.params.gravity=high", "env.params.gravity must be of the same kind as 9.8"),
    ],
)
def test_invalid_assignment_names_the_cause(assignment, message):
    with pytest.raises(jp.InputError, match=message):
        resolve_arguments("--set", assignment)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("[agent\n", [], "not valid UTF-8 TOML: .* line 1"),
        ("seed = 1", ["--seed", 2], "'seed' contradicts --seed 2"),
        ("env.game = 'Acrobot-v1'", [], "the file is for Acrobot-v1"),
    ],
)
def test_invalid_or_contradictory_file_names_the_cause(content, flags, message, tmp_path):
    (tmp_path / "settings.toml").write_text(content)
    with pytest.raises(jp.InputError, match=message):
        resolve_arguments("--config", tmp_path / "settings.toml", *flags)


def test_stored_settings_repeat_a_command_with_vector_figures(command):
    command(
        "audit", "reservoir", "--set", "num_budgets=3", "--figure-format", "svg", "--out", "run"
    )
    assert tomllib.loads(Path("run/settings.toml").read_text())["num_budgets"] == 3
    assert ElementTree.parse(next(Path("run").glob("*.svg"))).getroot().tag.endswith("svg")
    arguments = "--config", "run/settings.toml", "--figure-format", "pdf", "--out", "run"
    assert "Reused results.nc" in command("audit", "reservoir", *arguments)
    assert b"/Type3" not in (pdf := next(Path("run").glob("*.pdf")).read_bytes())
    assert pdf.startswith(b"%PDF")


def test_checkpoint_has_the_resolved_settings(command):
    settings = "--set", "agent.hidden=[3]", "--set", "num_episodes=1"
    result = command("train", "CartPole-v1", "--steps", 16, *settings, "--json")
    assert deep.load(result["checkpoint"]).agent.hidden == (3,)
