import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.agent_files import make_onnx_model

from jaxrl_poison.deep.importers.loading import import_policy
from jaxrl_poison.errors import InputError

GENERATOR = np.random.default_rng(0)
OBSERVATIONS = np.float32(GENERATOR.normal(size=(64, 4)))
SHAPES = {"w": (5, 4), "u": (3, 5), "b": 5, "q": (5, 2), "c": 2, "v": (5, 1), "mean": (1, 4)}
CONSTANTS = {name: GENERATOR.normal(size=shape) for name, shape in SHAPES.items()}
CONSTANTS |= {"var": [4, 1, 0.25, 9], "low": -2, "high": 2, "one": 1, "half": 0.5}
HIDDEN_NODES = [("Gemm", "x w b", "z", {"transB": 1}), ("Tanh", "z", "h")]
CONTINUOUS_TRUNK = [("MatMul", "x u", "z"), ("Relu", "z", "h"), ("MatMul", "h v", "m")]


@pytest.fixture
def import_model(write_file):
    def import_nodes(nodes, env, **options):
        model = make_onnx_model(nodes, CONSTANTS, **options)
        return model, import_policy(write_file("agent.onnx", model.SerializeToString()), env)

    return import_nodes


def run_reference(model, observations):
    return ReferenceEvaluator(model).run(None, {"x": observations})


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (
            10,
            [
                ("Flatten", "x", "f"),
                ("Clip", "f", "i", {"min": -1.0, "max": 0.5}),
                ("Gemm", "i w b", "z", {"transB": 1, "alpha": 2.0, "beta": 0.5}),
                ("Relu", "z", "h"),
                ("MatMul", "h q", "p"),
                ("Add", "c p", "y"),
            ],
        ),
        (
            17,
            [
                ("Sqrt", "var", "std"),
                ("Sub", "x mean", "d"),
                ("Div", "d std", "n"),
                ("Clip", "n low one", "i"),
                ("Transpose", "w", "t"),
                ("MatMul", "i t", "z"),
                ("MatMul", "z q", "p"),
                ("Sub", "c p", "y"),
            ],
        ),
        (17, [*HIDDEN_NODES, ("Mul", "h b", "s"), ("Sub", "s b", "g"), ("Gemm", "g q", "y")]),
        (17, [HIDDEN_NODES[0], ("Sigmoid", "z", "g"), ("Mul", "z g", "h"), ("Gemm", "h q c", "y")]),
    ],
)
def test_scores_match_the_reference_evaluator(import_model, cartpole, opset, nodes):
    model, policy = import_model(nodes, cartpole, opset=opset)
    (expected,) = run_reference(model, OBSERVATIONS)
    np.testing.assert_allclose(policy(OBSERVATIONS).scores, expected, atol=1e-4)


def test_actor_critic_with_external_weights(cartpole, tmp_path):
    head = [
        ("Gemm", "h q c", "l"),
        ("ReduceLogSumExp", "l", "t", {"axes": [-1]}),
        ("Sub", "l t", "p"),
    ]
    head += [("ArgMax", "p", "a", {"axis": 1, "keepdims": 0}), ("Cast", "a", "y", {"to": 7})]
    nodes = [*HIDDEN_NODES, *head, ("Gemm", "h v", "value"), ("Exp", "p", "other")]
    model = make_onnx_model(nodes, CONSTANTS, outputs=("value", "y", "other"))
    values, actions, _ = run_reference(model, OBSERVATIONS)
    path = tmp_path / "agent.onnx"
    onnx.save(model, path, save_as_external_data=True, location="agent.data", size_threshold=0)
    policy = import_policy(path, cartpole)
    assert policy.output_kind == "categorical" and len(set(actions)) == 2
    np.testing.assert_array_equal(policy.act(OBSERVATIONS), actions)
    np.testing.assert_allclose(policy.compute_value(OBSERVATIONS), values[:, 0], atol=1e-4)
    (tmp_path / "agent.data").unlink()
    with pytest.raises(InputError, match=r"'agent\.data'"):
        import_policy(path, cartpole)


def test_external_weights_outside_the_directory_raise(cartpole, write_file):
    model = make_onnx_model([*HIDDEN_NODES, ("Gemm", "h q", "y")], CONSTANTS)
    tensor = model.graph.initializer[0]
    write_file("weights", tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "../weights")
    tensor.ClearField("raw_data")
    with pytest.raises(InputError, match="cannot read the weights"):
        import_policy(write_file("inner/agent.onnx", model.SerializeToString()), cartpole)


@pytest.mark.parametrize(
    ("head", "factor"),
    [
        ([("Identity", "m", "y")], 1),
        ([("Clip", "m low high", "y")], 1),
        ([("Clip", "m low high", "k"), ("Tanh", "k", "y")], 2),
        ([("Tanh", "m", "t"), ("Mul", "t high", "s"), ("Clip", "s low high", "y")], 1),
    ],
)
def test_continuous_heads(import_model, pendulum, head, factor):
    model, policy = import_model([*CONTINUOUS_TRUNK, *head], pendulum)
    states = 3 * OBSERVATIONS[:, :3]
    (outputs,) = run_reference(model, states)
    np.testing.assert_allclose(policy.act(states), (factor * outputs).clip(-2, 2), atol=1e-4)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ([("Conv", "m v", "y")], "'Conv'"),
        ([("Add", "m z", "y")], "joins two branches"),
        ([("RandomNormalLike", "one", "n"), ("Add", "m n", "y")], "'RandomNormalLike'"),
        ([("Relu", "m", "y")], "relu after the last linear layer"),
        ([("Cast", "m", "y", {"to": 7})], "Cast"),
        ([("LeakyRelu", "m", "y", {"alpha": 0.2})], "'LeakyRelu'"),
        ([("Softmax", "m", "y", {"axis": 0})], "'Softmax'"),
        ([("Softmax", "m", "y")], "1 discrete actions"),
        ([("Tanh", "m", "t"), ("Mul", "t half", "y")], r"actions are in \[-0.5, 0.5\]"),
        ([("Tanh", "m", "t"), ("Mul", "t high", "s"), ("Clip", "s low one", "y")], "Clip after"),
    ],
)
def test_unsupported_graphs_raise(import_model, pendulum, head, message):
    with pytest.raises(InputError, match=message):
        import_model([*CONTINUOUS_TRUNK, *head], pendulum)
