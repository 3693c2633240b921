"""Frameworks that start their own processes, given only `TPU_DIST_VIRTUAL`."""

import os
import re
import sys

import pytest

from . import offline

FRAMEWORKS = offline.HERE / "frameworks_job.py"
ENGINES = os.environ.get("SERVING_ENGINES")
"""Where `make check-serving` has installed the real ones."""
FSDP2 = [
    *("--use_fsdp", "--fsdp_version", "2", "--fsdp_reshard_after_forward", "true"),
    *("--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "--fsdp_transformer_layer_cls_to_wrap", "Block"),
]


@pytest.mark.parametrize(
    ("flags", "wrapper"), [([], "DistributedDataParallel"), (FSDP2, "FSDPSequential")], ids=["ddp", "fsdp2"]
)
def test_accelerate_launch_trains_and_resumes_on_every_device(tmp_path, flags, wrapper):
    launch = [offline.TPURUN.with_name("accelerate"), "launch", *flags]
    output = offline.run(tmp_path, *launch, FRAMEWORKS, "accelerate", TPU_DIST_VIRTUAL="v5p:1x2x1")
    assert output.count(f"{wrapper} trained on 2 x tpu") == 2, output


def test_lightning_fabric_trains_on_every_device(tmp_path):
    output = offline.run(tmp_path, sys.executable, FRAMEWORKS, "fabric", TPU_DIST_VIRTUAL="v5p:1x2x1")
    assert [output.count(f"{name} trained on 2 x tpu") for name in ("ddp", "bf16", "fsdp")] == [2] * 3, output


def test_lightnings_trainer_trains_and_resumes_on_every_device(tmp_path):
    output = offline.run(tmp_path, sys.executable, FRAMEWORKS, "trainer", TPU_DIST_VIRTUAL="v5p:1x2x1")
    assert output.count("trainer trained on 2 x tpu") == 2, output


def test_lightning_picks_the_device_under_each_of_its_names(tmp_path):
    output = offline.run(tmp_path, sys.executable, FRAMEWORKS, "under_each_name", TPU_DIST_VIRTUAL="v5e:1x1")
    names = ("lightning_fabric", "pytorch_lightning", "lightning.fabric", "lightning.pytorch")
    assert dict(re.findall(r"(\S+) picks (\w+)", output)) == dict.fromkeys(names, "tpu"), output


@pytest.mark.parametrize("engine", ["vllm", "sglang"] if ENGINES else ["like_them"])
@pytest.mark.long
def test_a_serving_engines_groups(tmp_path, engine):
    job, found = offline.HERE / "serving_job.py", {"PYTHONPATH": ENGINES} if ENGINES else {}
    output = offline.run(tmp_path, sys.executable, job, engine, TPU_DIST_VIRTUAL="v5e:2x2", **found)
    assert output.count(f"{engine} served on tpu:0") == 4, output
