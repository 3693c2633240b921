"""The manual against the code that it describes."""

import contextlib
import inspect
import io
import re

import pytest
import torch.distributed as dist
import tpu_dist
from pool import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere_and_the_readme_leads_to_every_page(path):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            assert anchor in anchors(target), f"{file}#{anchor}"
    if path != PAGES[0]:
        assert f"(docs/{path.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("name", tpu_dist.__all__)
def test_the_api_page_has_each_name_with_its_signature(name):
    item, arguments = getattr(tpu_dist, name), ""
    if inspect.isfunction(item):
        parameters = inspect.signature(item).parameters.values()
        arguments = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert f"`tpu_dist.{name}{arguments}`" in page("api.md")


def test_the_api_page_has_each_counter():
    section = page("api.md").split("## Counters")[1].split("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", section)) == set(tpu_dist.stats())


def test_a_calls_way_names_files_and_functions_that_exist():
    steps = re.findall(r"^\| \d+ \| `(.+?)` \| `(\w+)` \|", page("contributing.md"), re.MULTILINE)
    assert len(steps) == 10
    for file, function in steps:
        assert re.search(rf"(def|fn) {function}\b", (ROOT / file).read_text()), (file, function)


def printed_by(program):
    dist.destroy_process_group()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(program, {})
    return output.getvalue()


def test_the_first_program_prints_what_the_page_says(ranks):
    text = page("getting-started.md")
    program, said = re.search(r"```python\n(.*?)```.*each prints (\S+)", text, re.DOTALL).groups()
    assert ranks.run(printed_by, program) == [f"{said}\n"] * 4


def test_the_recipes_ask_for_cpus_and_keep_a_failed_pod():
    text = page("clusters.md")
    assert re.search(r"^srun --cpus-per-task=\d\d+ tpurun", text, re.MULTILINE)
    pod = re.search(r"^          template:\n            spec:\n((?: {14}.*\n)+)", text, re.MULTILINE)[1]
    assert re.search(r"^ {14}restartPolicy: Never\b", pod, re.MULTILINE)
