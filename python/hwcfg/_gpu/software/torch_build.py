"""What the installed torch was built for, read from its files."""

import os

from hwcfg._base import Record
from hwcfg._gpu.software import constants, find


class Build(Record):
    version: str
    cuda: str | None
    hip: str | None


def installed() -> Build | None:
    """None without torch, and where its build cannot be read."""
    spec = find("torch")
    if spec is None or not spec.origin:
        return None
    values = constants(os.path.join(os.path.dirname(spec.origin), "version.py"))
    if "cuda" not in values:
        return None
    version = values.get("__version__") or "of unknown version"
    return Build(version=version, cuda=values["cuda"], hip=values.get("hip"))
