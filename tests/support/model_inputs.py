"""Small models and logs, and functions that load them through files in the working directory."""

from pathlib import Path

import numpy as np
import pytest

from jaxrl_poison import tabular

HEADER = "state,action,next_state,probability,reward\n"
COST_HEADER = HEADER.replace("reward", "cost")
HALL = HEADER + (
    "hall,left,pit,1,-0.04\nhall,right,exit,1,-0.04\npit,stop,pit,1,-1\nexit,stop,exit,1,1\n"
)
ARRAYS = {"p": np.full((3, 2, 3), 1 / 3), "cost": np.zeros(3), "discount": 0.9, "layout": "sas"}
COUNTS = """state,action,next_state,reward,count
up,run,up,1,99
up,run,down,-20,1
up,idle,up,0,50
down,fix,up,-5,10
"""
TRAJECTORY = """episode,step,state,action,reward,terminal
1,0,a,x,1,0
1,1,b,x,2,1
2,0,a,y,0,0
2,1,a,x,1,0
2,2,b,x,4,1
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_csv(content, **arguments):
    Path("model.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tabular.load_model("model.csv", **{"discount": 0.9, **arguments})


def load_npz(load_arguments=None, **arrays):
    np.savez("model.npz", **arrays)
    return tabular.load_model("model.npz", **(load_arguments or {}))


def write_log(text):
    Path("log.csv").write_bytes(text.encode())
    return "log.csv"


def read_text_log(text, **arguments):
    return tabular.read_log(write_log(text), discount=0.9, **arguments)


def get_values(log):
    return dict(zip(log.mdp.states, tabular.solve(log.mdp).values.tolist(), strict=True))
