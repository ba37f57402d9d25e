from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.io.policy_files import (
    read_executed_actions,
    read_policy,
    read_shown_states,
)


@pytest.fixture(scope="module")
def mdp():
    """States 1 and 2 have two actions, state 3 has one, and `end` is terminal."""
    pairs = [(1, "wait"), (1, "run"), (2, "wait"), (2, "run"), (3, "wait")]
    rows = [(state, action, "end", 1, 1, 1) for state, action in pairs]
    columns = ["state", "action", "next_state", "probability", "reward", "terminal"]
    return tabular.load_model(pd.DataFrame(rows, columns=columns), discount=0.9)


def read_text(reader, text, mdp):
    Path("table.csv").write_text(text)
    return reader("table.csv", mdp)


@pytest.mark.parametrize(
    "text",
    [
        "state,action\n1,run\n2,wait\n",
        "Policy of May\n\nAction;State;Note\nwait;2.0;x\n\nrun;1.0;\nwait;3;\n;end;\n",
        "s,a\n1,run\n1,run\n2,wait\nend,(terminal)\n",
        "state,action,probability\n1,run,1\n1,wait,0\n2,wait,1.0\n3,run,0\n",
    ],
)
def test_read_policy_resolves_labels(mdp, text):
    np.testing.assert_array_equal(read_text(read_policy, text, mdp), [1, 0, 0, -1])


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_policy, "state,action\n1,run\n", "no action in '2'"),
        (read_policy, "state,action\n1,run\n2,run\n1,wait\n", "row 2: state '1' has two actions"),
        (read_policy, "state,action\n1,run\n4,run\n", "row 3: unknown state '4'"),
        (read_policy, "state,action\n1,Run\n2,run\n", "row 2: unknown action 'Run'"),
        (read_policy, "state,action\n1,run\n2,run\n3,run\n", "row 4: .* is not available"),
        (read_policy, "state,action\n1,run\n2,\n", "row 3: the action is empty"),
        (read_policy, "state,action,p\n1,run,0.7\n2,run,1\n", "must be deterministic"),
        (read_shown_states, "state,other\n1,2\n", "no column 'shown_state'"),
        (read_shown_states, "state,shown,probability\n1,2,0.1\n", "'probability' is not supported"),
        (read_executed_actions, "state,action,forced\n1,run,wait\n", "no column 'executed_action'"),
        (read_executed_actions, "state,action\n3,run\n", "row 2: .* is not available"),
    ],
)
def test_invalid_table_raises(mdp, reader, text, message):
    with pytest.raises(InputError, match=f"^table.csv: .*{message}"):
        read_text(reader, text, mdp)


@pytest.mark.parametrize(
    ("reader", "text", "expected"),
    [
        (read_shown_states, "Shown state,State\n2,1\n1,3\n", [[0, 1], [2, 0]]),
        (read_executed_actions, "state,action\n2,run\n", [[1, 1]]),
        (read_executed_actions, "state,action carried out\n2,run\n", [[1, 1]]),
        (read_executed_actions, "executed_action,state,action\nrun,2,wait\n", [[1, 0, 1]]),
    ],
)
def test_substitutions_are_read_as_indices(mdp, reader, text, expected):
    np.testing.assert_array_equal(read_text(reader, text, mdp), expected)


def test_unknown_states_are_ignored_only_if_the_policy_is_complete(mdp):
    frame = pd.DataFrame({"state": [1, 2, 9], "action": ["run", "wait", "jump"]})
    assert read_policy(frame, mdp, ignore_unknown_states=True).tolist() == [1, 0, 0, -1]
    with pytest.raises(InputError, match="no action in '1'"):
        read_policy(frame[1:], mdp, ignore_unknown_states=True)
