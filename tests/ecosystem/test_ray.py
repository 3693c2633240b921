"""tpu_dist.ray on a real cluster of several nodes. The scenarios are in ray_cluster.py."""

import json
import sys

import pytest

from . import offline, ray_cluster


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    chosen = [item.callspec.id for item in request.session.items if item.originalname == "test_on_a_cluster"]
    offline.run(folder, sys.executable, ray_cluster.__file__, *chosen, timeout=1100)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in ray_cluster.SCENARIOS])
def test_on_a_cluster(failures, name):
    assert failures[name] is None, failures[name]
