"""Installs conda-forge packages on a machine that has no conda: conda_install.py PREFIX PACKAGE..."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def create(prefix: Path, packages: list[str]) -> None:
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
