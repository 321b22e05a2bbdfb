"""Every numeric setting has an upper bound."""

import importlib
import pkgutil
from typing import get_args

import pytest

import topicmill
from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Settings


def list_subclasses(parent):
    return {parent}.union(*map(list_subclasses, parent.__subclasses__()))


def is_numeric(annotation):
    return annotation in (int, float) or any(map(is_numeric, get_args(annotation)))


def test_every_numeric_setting_has_an_upper_bound():
    for module in pkgutil.walk_packages(topicmill.__path__, "topicmill."):
        if not module.name.endswith("__main__") and module.name != "topicmill.ps.transport.mpi":
            importlib.import_module(module.name)
    groups = {g for g in list_subclasses(Settings) if g.__module__.startswith("topicmill.")}
    assert {"SlurmSettings", "Graph", "_SearchRequest"} <= {group.__name__ for group in groups}
    unbounded = {
        f"{group.__name__}.{name}"
        for group in groups
        for name, field in group.model_fields.items()
        if is_numeric(field.annotation)
        and not any(hasattr(item, "le") or hasattr(item, "lt") for item in field.metadata)
    }
    # `topics` may be a list of levels, so a validator bounds it.
    with_levels = {g for g in groups if f"{g.__name__}.topics" in unbounded}
    for group in with_levels:
        with pytest.raises(TopicmillError, match="at most 10,000,000"):
            group.from_values({"topics": 10**7 + 1})
    assert unbounded == {f"{group.__name__}.topics" for group in with_levels}
