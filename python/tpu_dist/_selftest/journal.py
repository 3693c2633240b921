"""The folder through which the driver and a host's workers talk. What is written there survives a crash."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

MAX_FILE_BYTES = 64 << 20

Event = Literal["started", "problem", "observed", "skipped", "finished"]


@dataclass(frozen=True)
class Settings:
    checks: list[str]
    check_seconds: float
    start_seconds: float
    plan: dict[str, Any]
    """From `tpurun --dry-run --json`."""


@dataclass(frozen=True)
class Entry:
    check: str
    attempt: int
    rank: int
    event: Event
    time: float
    detail: Any = None
    """The log's size for `started`, a text for `problem` and `skipped`, and named values for `observed`."""

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def parse(text: str) -> list[Entry]:
    """A last line with no end is still being written."""
    return [Entry(**json.loads(line)) for line in text.split("\n")[:-1]]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log"
        """The output of tpurun and its workers."""
        self.restarted_after_exit = folder / "restarted-after-exit"
        """Exists if tpurun started workers after the last ones had reached their end."""

    def save_settings(self, settings: Settings) -> None:
        (self.folder / "settings.json").write_text(json.dumps(asdict(settings)))

    def settings(self) -> Settings:
        return Settings(**json.loads((self.folder / "settings.json").read_text()))

    def write(self, writer: str, entries: list[Entry]) -> None:
        """Each process has a file of its own, so that one killed in mid-line spoils no other's."""
        with (self.folder / f"{writer}.jsonl").open("a") as file:
            file.write("".join(entry.line() for entry in entries))

    def entries(self) -> list[Entry]:
        found = []
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open() as file:
                found += parse(file.read(MAX_FILE_BYTES))
        return found
