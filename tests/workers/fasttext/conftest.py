from dataclasses import replace

import pytest

from topicmill.launch import train


@pytest.fixture
def set_layout(monkeypatch):
    """Return a function that makes training run several workers and servers in this process."""
    plan_resources = train.plan_resources

    def patch_planner(worker_count, resident_fraction=1):
        def plan_in_process(*args, **kwargs):
            plan = plan_resources(*args, **kwargs)
            layout = replace(plan.layout, worker_ranks=(0,) * worker_count, server_ranks=(0, 0))
            partition = replace(
                plan.partition,
                worker_count=worker_count,
                resident_fraction=resident_fraction,
                is_distributed=True,
            )
            return replace(plan, layout=layout, partition=partition)

        monkeypatch.setattr(train, "plan_resources", plan_in_process)

    return patch_planner
