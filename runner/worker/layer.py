"""A writable virtualenv on top of a read-only Python, whose packages stay visible beneath it.

This is a script for the Python that commands use, which need not be the worker's: `python - DIRECTORY`.
"""

from __future__ import annotations

import glob
import importlib.metadata
import importlib.util
import os
import re
import site
import sys
import sysconfig
import venv

_SCRIPT = """#!{python}
import importlib, sys
if __name__ == "__main__":
    sys.exit(importlib.import_module("{module}").{name}())
"""


def make(directory: str) -> None:
    venv.create(directory, symlinks=True)
    beneath = [path for path in [*site.getsitepackages(), site.getusersitepackages()] if path in sys.path]
    lines = [f"import site; site.addsitedir({path!r})" for path in beneath]
    has_pip = bool(importlib.util.find_spec("pip"))
    if not has_pip:  # as in a virtualenv that uv made; pip can run from its wheel
        folders = (f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled", "/usr/share/python-wheels")
        wheels = [wheel for folder in folders for wheel in glob.glob(f"{folder}/pip-*.whl")][:1]
        lines, has_pip = lines + wheels, bool(wheels)
    packages = glob.glob(f"{glob.escape(directory)}/lib/*/site-packages")[0]
    with open(f"{packages}/zz-beneath.pth", "w") as handle:
        handle.write("\n".join(lines) + "\n")
    # The scripts beneath start their own Python, which would not see what set-up installs.
    scripts = dict.fromkeys(("pip", "pip3") if has_pip else (), "pip._internal.cli.main:main")
    for distribution in importlib.metadata.distributions(path=beneath):
        scripts.update((each.name, each.value) for each in distribution.entry_points if each.group == "console_scripts")
    for name, target in scripts.items():
        found, path = re.match(r"([\w.]+) *: *([\w.]+)", target), f"{directory}/bin/{os.path.basename(name)}"
        if found and not os.path.lexists(path):
            with open(path, "w") as handle:
                handle.write(_SCRIPT.format(python=f"{directory}/bin/python", module=found[1], name=found[2]))
            os.chmod(path, 0o755)


if __name__ == "__main__":
    make(sys.argv[1])
