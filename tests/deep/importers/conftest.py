import pytest

from jaxrl_poison import deep


@pytest.fixture(scope="package")
def cartpole():
    return deep.environment("CartPole-v1", unit="raw")


@pytest.fixture(scope="package")
def pendulum():
    return deep.environment("Pendulum-v1", unit="raw")


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    return write
