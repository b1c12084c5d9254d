"""A seeded sample of PyTorch's database of ops, exported. `python -m sweep --modes export,export_dynamic` runs all."""

import random

import pytest

from sweep import entries, exports

CASES_FOR_A_MODE = 5


@pytest.mark.parametrize("mode", exports.MODES)
def test_sample_of_exports(mode):
    names = random.Random(mode).sample(sorted(entries.ENTRIES), CASES_FOR_A_MODE)
    outcomes = {name: entries.run(entries.Case(name, mode, "float32", samples=1)) for name in names}
    assert all(outcome.verdict in ("device", "refused", "skipped") for outcome in outcomes.values()), outcomes
    assert sum(outcome.verdict == "device" for outcome in outcomes.values()) > CASES_FOR_A_MODE / 2, outcomes
