"""Pretrained models and the Hugging Face examples on a virtual slice, against the CPU."""

import json
import re
import sys

import pytest
from huggingface_hub import constants, snapshot_download

from . import offline

pytestmark = pytest.mark.timeout(1800)
MODEL = "distilbert/distilgpt2"
RESNET = "timm/resnet18.a1_in1k"
TWO_DEVICES = (offline.TPURUN, "--virtual", "v5p:1x2x1")
ON_THE_CPU = """
import sys, torch, hf_finetune, hf_trainer, serve, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
tokens = torch.tensor([tokenizer(text).input_ids[:16] for text in hf_finetune.FACTS[:2]])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(2):
    loss = model(tokens, labels=tokens).loss
    print(f"step {step} loss {loss.item()}")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model, trained = serve.load(sys.argv[1])
for version in range(2):
    answer = serve.complete(model, tokenizer(serve.PROMPT).input_ids)
    print(f"version {version}: {tokenizer.decode(answer)!r}")
    lesson = torch.tensor([tokenizer(serve.LESSON).input_ids])
    serve.learn(model, lesson, torch.optim.AdamW(trained.values(), serve.RATE), 4)
sys.argv[1:] = ["--steps", "3", "--batch", "8"]
hf_trainer.main()
"""


@pytest.fixture(scope="module")
def cache():
    """The downloads, made before the network goes away."""
    snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"])
    snapshot_download(RESNET, allow_patterns=["model.safetensors"])
    return {"HF_HUB_CACHE": constants.HF_HUB_CACHE}


@pytest.fixture(scope="module")
def on_the_cpu(cache, tmp_path_factory):
    variables = cache | {"PYTHONPATH": str(offline.EXAMPLES), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return offline.run(tmp_path_factory.mktemp("cpu"), sys.executable, "-c", ON_THE_CPU, MODEL, **variables)


@pytest.mark.long
def test_distilgpt2_fine_tunes_with_fsdp2(cache, on_the_cpu, tmp_path):
    output = offline.run(tmp_path, *TWO_DEVICES, offline.EXAMPLES / "hf_finetune.py", "--steps", 2, **cache)
    ours, theirs = ([*map(float, re.findall(r"step \d loss (\S+)", text))] for text in (output, on_the_cpu))
    assert ours[1] < ours[0]
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_an_unchanged_trainer_script_trains_as_one_job(on_the_cpu, tmp_path):
    output = offline.run(tmp_path, *TWO_DEVICES, offline.EXAMPLES / "hf_trainer.py", "--steps", 3)
    [ours] = re.findall(r"2 x tpu, losses: (.*)", output)
    [theirs] = re.findall(r"1 x cpu, losses: (.*)", on_the_cpu)
    assert json.loads(ours) == pytest.approx(json.loads(theirs), rel=1e-4)


@pytest.mark.long
def test_a_served_model_answers_as_one_process_does_before_and_after_new_weights(cache, on_the_cpu, tmp_path):
    output = offline.run(
        tmp_path, offline.TPURUN, "--virtual", "v5e:2x2", offline.EXAMPLES / "serve.py", **cache
    )
    ours, theirs = (re.findall(r"version \d: (.*)", text) for text in (output, on_the_cpu))
    assert ours == theirs and len(set(ours)) == 2


@pytest.mark.long
def test_resnet_18_has_the_cpus_weights_statistics_and_evaluation_loss_under_ddp(cache, tmp_path):
    offline.run(tmp_path, *TWO_DEVICES, offline.HERE / "models_job.py", "resnet", RESNET, **cache)


@pytest.mark.long
def test_gradient_checkpointing_changes_no_gradient_of_distilgpt2_under_fsdp2(cache, tmp_path):
    offline.run(tmp_path, *TWO_DEVICES, offline.HERE / "models_job.py", "gpt2", MODEL, **cache)
