"""The folder of torch-tpu's shared compile cache. This file imports no torch.

torch-tpu has one default for all of a machine's users, and aborts unless it may change the mode of the folder
that it finds there.
"""

import contextlib
import os
import warnings
from pathlib import Path

from tpu_dist import _environment

ROOT = Path("/dev/shm/torch_tpu_cache")
VARIABLE = "TORCH_TPU_TIER2_COMPILATION_CACHE"
"""Names a folder under that root."""
DISABLED = "disabled"


def _claim(folder: Path) -> bool:
    """Whether it is this user's, with all that it holds. A new one is private, since its files are run."""
    try:
        with contextlib.suppress(FileExistsError):
            ROOT.mkdir()
            # Other users' paths lead through it, whatever this one's umask.
            ROOT.chmod(0o755)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        is_own = all(path.lstat().st_uid == os.geteuid() for path in (folder, *folder.iterdir()))
    except OSError:
        return False
    return is_own and os.access(folder, os.W_OK)


def choose(name: str) -> str:
    """What the variable should hold: `name`, or else a folder of this user's beside that or the root."""
    own = f"{name.replace('/', '-')}-{os.geteuid()}"
    return next((each for each in (name, own, f"../{ROOT.name}-{own}") if _claim(ROOT / each)), DISABLED)


def keep_users_apart() -> None:
    name = _environment.text(VARIABLE) or "default"
    if name == DISABLED or (chosen := choose(name)) == name:
        return
    # By default, a job of one process uses no such cache.
    is_used = _environment.is_set(VARIABLE) or _environment.number_if_any("WORLD_SIZE") not in (None, 1)
    _environment.set_variables({VARIABLE: chosen})
    if chosen == DISABLED and is_used:
        cause = f"this user can make no folder in {ROOT} or beside it"
        warnings.warn(f"tpu_dist: {cause}, so each rank compiles for itself", stacklevel=1)
