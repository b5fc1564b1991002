import pytest

from tests.helm.chart import Helm


@pytest.fixture(scope="module")
def helm(program, tmp_path_factory):
    return Helm(program("helm"), tmp_path_factory.mktemp("helm"))
