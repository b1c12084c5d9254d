"""The order of the tests, and which of them must run on the same worker."""

import random

import pytest
from launches import Case, Verdicts

#: The longest tests are here. They start first, so that the short ones even out the workers at the end.
LONGEST = ("tests/distributed", "tests/spmd", "tests/libraries", "tests/test_package.py", "tests/frontend/sizes")


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in the random order of this seed")


def pytest_report_header(config):
    seed = config.getoption("shuffle")
    return None if seed is None else f"order: --shuffle={seed}"


def case_of(item):
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) else None


def shares_a_fixture_with_its_file(item):
    """Such a fixture is slow to make, and each worker would make its own."""
    return any(definitions[-1].scope == "module" for definitions in item._fixtureinfo.name2fixturedefs.values())


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if case := case_of(item):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{case.launch.label}"))
        elif shares_a_fixture_with_its_file(item):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    # In between, pytest-xdist reads the groups, and pytest sorts the tests by their fixtures.
    yield
    if (seed := config.getoption("shuffle")) is None:
        items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))
    else:
        random.Random(seed).shuffle(items)


@pytest.fixture(scope="session")
def verdicts(request, tmp_path_factory):
    return Verdicts(list(filter(None, map(case_of, request.session.items))), lambda: tmp_path_factory.mktemp("launch"))
