"""Finds the programs that were installed with this package."""

import os
import shutil
import sysconfig

from tpu_dist import _environment


def program(name: str) -> str:
    found = shutil.which(
        name, path=os.pathsep.join([sysconfig.get_path("scripts"), _environment.required("PATH")])
    )
    if found is None:
        raise ValueError(
            f"{name} is neither beside this Python nor on PATH; reinstall the package that has it"
        )
    return found
