"""One table holds every variable: the docs and the source agree with it, and its rules hold everywhere."""

import ast
import contextlib
import re
import sys
from pathlib import Path

import pytest
from launcher.harness import Lab, column
from pool import ROOT
from tpu_dist import _environment, _native

TABLE = {row["name"]: row for row in _native.settings_table()}
PAGE = (ROOT / "docs" / "settings.md").read_text()
PACKAGE = ROOT / "python" / "tpu_dist"


@pytest.fixture
def lab(tmp_path):
    with contextlib.closing(Lab(tmp_path)) as lab:
        yield lab


def test_the_page_has_every_variable_with_its_values_and_its_default():
    assert set(re.findall(r"`([A-Z][A-Z0-9_]*[A-Z0-9])`", PAGE)) - {"PET_NNODES"} == set(TABLE)
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (?:`(.*?)` )?\|", PAGE, re.MULTILINE)
    internal = re.findall(r"`(\w+)`", PAGE.split("## Not for users")[1].split("\n## ")[0])
    assert sorted(rows) == sorted(
        (name, row["expected"], row["default"] or "")
        for name, row in TABLE.items()
        if name.startswith("TPU_DIST_") and name not in internal
    )


def test_no_page_and_no_message_names_a_setting_that_does_not_exist():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *PACKAGE.rglob("*.py"), *ROOT.glob("*/src/**/*.rs")]
    named = {name for file in files for name in re.findall(r"\bTPU_DIST_[A-Z0-9_]+", file.read_text())}
    assert "TPU_DIST_VOTE_GRACE" in named and named <= set(TABLE)


def test_rust_reads_the_environment_only_through_the_table():
    def reads(path):
        code = re.sub(r"//.*", "", path.read_text().partition("#[cfg(test)]\nmod tests {")[0])
        return re.search(r"\b(env::(\{|(set_|remove_)?var)|[gs]etenv\b)|\.given\(\"", code)

    sources = [path for path in ROOT.glob("*/src/**/*.rs") if "simulation" not in str(path.relative_to(ROOT))]
    assert list(filter(reads, sources)) == [ROOT / "settings" / "src" / "env.rs"]


def test_python_reads_the_environment_only_through_the_table():
    readers, names = set(), set()
    for path in PACKAGE.rglob("*.py"):
        if re.search(r"\b(environb?|getenv|putenv)\b", path.read_text()):
            readers.add(path)
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            if re.search(r"\b(_environment\.\w+|is_set|number_if_any|_read)$", ast.unparse(call.func)):
                arguments = [key for each in call.args for key in getattr(each, "keys", [each])]
                names |= {each.value for each in arguments if isinstance(getattr(each, "value", None), str)}
    assert readers == {PACKAGE / "_environment.py"}
    assert {"TPU_DIST_VIRTUAL", "NODE_RANK"} <= names and {name for name in names if name.isupper()} <= set(
        TABLE
    )


@pytest.mark.parametrize("name", TABLE)
def test_empty_is_unset_and_white_space_is_ignored(name):
    assert _native.parse_setting(name, "") is _native.parse_setting(name, " \r\n") is None
    good = TABLE[name]["default"] or {"TPU_DIST_ADDR": "::1", "TORCH_TPU_SPMD_HANDSHAKE_STAGE": "OFF"}.get(
        name, "1"
    )
    assert _native.parse_setting(name, f"\t {good}\r\n") == _native.parse_setting(name, good) is not None


@pytest.mark.parametrize("word", ["0", "off", " False\n", "NO"])
def test_zero_is_off(word):
    expected = {
        "TPU_DIST_ENCRYPT": False,
        "TPU_DIST_VIRTUAL_CHECK": False,
        "TPU_DIST_VIRTUAL_VERBOSE": False,
        "TPU_DIST_STUCK_EXIT": False,
        "TPU_DIST_HANDSHAKE": "off",
        "TPU_DIST_TRANSFERS": "host",
        "TPU_DIST_FORMS": "plain",
        "TPU_DIST_DUMP": None,
        "TPU_DIST_VIRTUAL": None,
    }
    assert {name: _native.parse_setting(name, word) for name in expected} == expected


@pytest.mark.parametrize(
    "name", [name for name, row in TABLE.items() if not re.match("text|a list", row["expected"])]
)
def test_a_bad_value_is_an_error_that_names_it(monkeypatch, name):
    for bad in "bad", "-2", "nan", "1e99":
        monkeypatch.setenv(name, bad)
        with pytest.raises(ValueError, match=f'^{name} must be .*, not "{bad}"$'):
            _environment.required(name)


def test_tpurun_refuses_a_workers_bad_setting_and_never_shows_a_secret(lab):
    lab.tpurun("", env={"TPU_DIST_VOTE_GRACE": "10s"}).refused("TPU_DIST_VOTE_GRACE must be seconds", '"10s"')
    job = lab.tpurun("", env={"TPU_DIST_TOKEN": "a secret in Latin-1: \udce9"})
    job.refused("TPU_DIST_TOKEN must be UTF-8")
    assert "secret" not in job.err


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("--rdzv-backend etcd --rdzv-endpoint http://root:hunter2@localhost:2379", {}),
        ("--rdzv-backend etcd --rdzv-conf password:hunter2", {}),
        ("", {"TPU_DIST_TOKEN_FILE": "hunter2" * 4}),
    ],
)
def test_a_secret_in_the_wrong_place_is_refused_and_not_shown(lab, flags, env):
    (job := lab.tpurun(flags, env=env)).refused("file")
    assert "hunter2" not in job.err


def test_an_error_names_the_variable_that_stood_for_a_flag(lab):
    lab.tpurun("", env={"TPU_DIST_VIRTUAL": "1"}).refused("TPU_DIST_VIRTUAL")
    lab.tpurun("", env={"TPU_DIST_VIRTUAL": "v5e:2x2", "TPU_DIST_VIRTUAL_SLICES": 0}).refused("_SLICES")


def test_variables_that_an_import_does_not_need_are_left_as_they_are(monkeypatch):
    stray = {"MASTER_PORT": "tcp://127.0.0.1:80", "GROUP_RANK": "workers", "TPU_DIST_ADDR": "eth0"}
    for name, value in (stray | {"TPU_DIST_VIRTUAL": "v5e:2x2"}).items():
        monkeypatch.setenv(name, value)
    changes = _native.variables_without_tpurun(1, 4, True)
    assert changes["RANK"] == "1" and not stray.keys() & changes.keys()


def test_rays_slices_on_one_host_have_their_own_ports_above_a_users_base():
    host = {
        "slice": None,
        "worker": None,
        "node": "n",
        "address": "h",
        "variables": {"TORCH_TPU_BASE_PORT": "9000"},
    }
    ranks = _native.rank_variables("v5e:2x2", [host | {"device": n} for n in range(8)], None, 1, "secret", 0)
    assert [ranks[n]["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(",")[0] for n in (0, 7)] == [
        "h:9000",
        "h:9004",
    ]


def test_a_users_address_is_kept(lab):
    workers = lab.tpurun("--nproc-per-node 2", env={"TPU_DIST_ADDR": "127.0.0.7"}).finish().workers(2)
    assert column(workers, "TPU_DIST_ADDR") == ["127.0.0.7"] * 2


JOINS = """
    import os, torch.distributed as dist, tpu_dist._backend
    os.environ["TPU_DIST_SUBGROUP"] = "host"
    for _ in range(2):
        dist.init_process_group("tpu_dist")
        dist.destroy_process_group()
"""


@pytest.mark.parametrize("launcher", ["tpurun", "torchrun"])
def test_an_unknown_name_gets_one_suggestion(lab, launcher):
    typed = {"TPU_DIST_HANDSHAK": "compile", "TPU_DIST_QUUX": "1", "TPU_DIST_EMPTY": ""}
    # From a Kubernetes Service that is called tpu-dist.
    service = {"TPU_DIST_SERVICE_HOST": "a", "TPU_DIST_PORT_80_TCP": "b"}
    command = (
        Path(sys.executable).with_name(launcher),
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    env = typed | service | {"TORCH_DEVICE_BACKEND_AUTOLOAD": None, "TPU_DIST_VIRTUAL": "0"}
    job = lab.spawn(*command, lab.script(JOINS), env=env).finish()
    assert sorted(re.findall(r"(\w+) is not a setting, and has no effect\. (.*)", job.err)) == [
        ("TPU_DIST_HANDSHAK", "Did you mean TPU_DIST_HANDSHAKE?"),
        ("TPU_DIST_QUUX", "docs/settings.md lists them"),
        ("TPU_DIST_SUBGROUP", "Did you mean TPU_DIST_SUBGROUPS?"),
    ]
