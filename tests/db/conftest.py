import sys

import pytest


@pytest.fixture(autouse=True)
def no_kept_plans(monkeypatch):
    """A test that changes a threshold must not get the plan that an earlier one has left."""
    if statements := sys.modules.get("tpuapps.db.sql.statements"):
        monkeypatch.setattr(statements, "_plans", statements.BoundedCache(64))
