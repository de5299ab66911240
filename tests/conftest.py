"""`--device` and `--backend` choose where the tests that take `kit` run."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='"cpu", "cuda", or the simulated "sim"')
    parser.addoption("--backend", action="append", help="default: every usual one for the device")


def pytest_configure(config):
    if config.getoption("--device") == "sim":
        import tests.simulated_device  # noqa: F401  (registers the device for the process)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and metafunc.definition.path.parent.name == "behaviour":
        usual = ["torch"] + ["native"] * (metafunc.config.getoption("--device") == "cpu")
        metafunc.parametrize("backend", metafunc.config.getoption("--backend") or usual)


@pytest.fixture
def kit(request, backend):
    from tests.behaviour.kit import Kit

    return Kit(request.config.getoption("--device"), backend)


@pytest.fixture
def device(request):
    """The name of a device that is not the CPU."""
    name = request.config.getoption("--device")
    return pytest.skip("needs --device sim or --device cuda") if name == "cpu" else name


def pytest_collection_modifyitems(items):
    """The files that take longest go first, so that neither worker is left alone with one."""
    slow = "test_in_own_process.py", "test_shards.py", "test_tutorials.py", "test_benchmarks.py"
    items.sort(key=lambda item: item.path.name not in slow)
