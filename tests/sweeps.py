"""Cases that only `make test-all` runs. Each repeats a check of which `make test` keeps another case."""

import pytest


def sweep(*values, **options):
    return pytest.param(*values, marks=pytest.mark.sweep, **options)
