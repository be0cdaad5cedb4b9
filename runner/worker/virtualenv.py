"""The host's own virtualenv. Its files are written directly, since starting Python would double a host's start.

    ~/.rehearse/env                  the virtualenv: writable, and first on PATH
    ~/.rehearse/toolchain/packages   a link to each of the toolchain's packages that commands may import
    ~/.rehearse/toolchain/N          a link to each folder of those: on ext4, a longer link takes a block of the disk
    ~/.rehearse/toolchain/bin        the toolchain's scripts, made to start this virtualenv's Python

The links are outside the virtualenv, so that pip never tries to uninstall through one.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import sys
from typing import Collection, Iterator

from runner.worker import tree
from runner.worker.facts import which

# These fill an environment, or make their own. They lend none of their packages to the project.
_INSTALLERS = re.compile(r"(python|pypy|pip)[\d.t]*|uvx?|poetry|pdm|hatch|pipenv|pipx|tox|nox|virtualenv|conda|mamba")
_NOT_THE_PROJECT = ("tests", "test", "docs", "examples", "scripts", "benchmarks", "setup", "conftest", "noxfile")
_LINKS = "rehearse-toolchain.pth"
_ENTRY_POINT = re.compile(r"^([\w.+-]+) *= *([\w.]+) *: *([\w.]+)", re.MULTILINE)
_SCRIPT = """#!{python}
import importlib, sys
if __name__ == "__main__":
    sys.exit(importlib.import_module("{module}").{function}())
"""
_WITHHELD = """#!/bin/sh
echo "${0##*/}: set-up did not install this command. Add its package to the ledger's \\`setup\\`." >&2
exit 127
"""


class Virtualenv:
    def __init__(self, places: dict[str, str], clone: str | None) -> None:
        """`clone` is the user's working tree, which an install of the project names."""
        self._workspace, self._clone = places["workspace"], clone
        self._root = f"{places['home']}/.rehearse/env"
        self._linked = f"{places['home']}/.rehearse/toolchain/packages"
        self._scripts = f"{places['home']}/.rehearse/toolchain/bin"
        self._site: str | None = None
        self.path: list[str] = []
        self.variables: dict[str, str] = {}

    def create(self, env: dict[str, str], clean: bool) -> list[str]:
        """Return the packages that it starts with: the toolchain's, or pip alone if it is to be `clean`."""
        for directory in (f"{self._root}/bin", self._linked, self._scripts):
            os.makedirs(directory)
        self.path = [f"{self._root}/bin", f"{self._workspace}/node_modules/.bin", self._scripts]
        self.variables = {
            **dict.fromkeys(("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "npm_config_prefix"), self._root),
            "UV_LINK_MODE": "copy",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "npm_config_update_notifier": "false",
        }
        found = _find_python(env)
        if not found:
            return []
        python, library, version = found
        self._write_skeleton(os.path.realpath(python), library, version)
        packages: dict[str, str] = {}
        for number, site in enumerate(reversed(_site_directories(python, library, env))):
            short = f"{os.path.dirname(self._linked)}/{number}"
            os.symlink(site, short)
            packages.update((name, f"{short}/{name}") for name in os.listdir(site) if name != "__pycache__")
        self._add_scripts(python, packages, clean)
        if clean:
            packages = {name: path for name, path in packages.items() if re.fullmatch(r"pip(-\d.*)?", name)}
        for name, path in packages.items():
            os.symlink("/".join(["..", *path.split("/")[-2:]]), f"{self._linked}/{name}")
        self._add_pip(library, "pip" in packages)
        return sorted(packages)

    def prefer_workspace(self, paths: Collection[str]) -> None:
        """Take away every installed copy of the project, whose files are `paths`, and import it from the workspace."""
        if not self._site:
            return
        roots: set[str] = set()
        for site in (self._site, self._linked):
            names = [name for name in os.listdir(site) if name != _LINKS]
            records = "\n".join(_read(f"{each}/RECORD") for each in self._built_from_the_project(site))
            own = set(re.findall(r"^(\w+)(?:/|\.py,)", records, re.MULTILINE))  # wherever their sources lie
            for name in names:
                module = name[:-3] if name.endswith(".py") else name
                root = _root_of(module, paths, anywhere=module in own)
                if root is not None:
                    _remove_copy(f"{site}/{name}", root + name, paths)
                    roots.add(root)
                elif name.endswith(".pth") or name.startswith(("__editable__", "_editable_")):
                    roots.update(self._redirect(f"{site}/{name}", paths))
        if roots:
            lines = [os.path.join(self._workspace, root) for root in sorted(roots)]
            _write(f"{self._site}/rehearse-project.pth", "\n".join(lines) + "\n")

    def uninstall_project(self) -> None:
        import csv

        for metadata in self._built_from_the_project(self._site) if self._site else ():
            with open(f"{metadata}/RECORD", newline="", errors="surrogateescape") as record:
                paths = [os.path.normpath(os.path.join(metadata, "..", row[0])) for row in csv.reader(record) if row]
            tree.remove(metadata)
            for path in paths:
                with contextlib.suppress(OSError):
                    os.unlink(path)
                    os.removedirs(os.path.dirname(path))

    def _write_skeleton(self, python: str, library: str, version: str) -> None:
        name = os.path.basename(library)  # such as python3.12
        self._site = f"{self._root}/lib/{name}/site-packages"
        os.makedirs(self._site)
        os.symlink("lib", f"{self._root}/lib64")
        for link in {"python", "python3", name}:
            os.symlink(python, f"{self._root}/bin/{link}")
        settings = f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\nversion = {version}\n"
        _write(f"{self._root}/pyvenv.cfg", settings)
        _write(f"{self._root}/bin/activate", "# This virtualenv is active already.\n")
        _write(f"{self._site}/{_LINKS}", f"import site; site.addsitedir({self._linked!a})\n")

    def _add_scripts(self, python: str, packages: dict[str, str], clean: bool) -> None:
        """The toolchain's own would start the toolchain's Python, with all of its packages and none of these."""
        scripts = {name: self._script(module, function) for name, module, function in _entry_points(packages)}
        if clean:
            programs = os.path.dirname(python)
            in_virtualenv = os.listdir(programs) if os.path.isfile(f"{programs}/../pyvenv.cfg") else []
            scripts = {name: _WITHHELD for name in (*scripts, *in_virtualenv) if not _INSTALLERS.fullmatch(name)}
        for name, text in scripts.items():
            _write(f"{self._scripts}/{name}", text, tree.EXECUTABLE)

    def _add_pip(self, library: str, is_linked: bool) -> None:
        """A virtualenv that uv made has no pip, but pip can run from the wheel that Python comes with."""
        if not is_linked:
            folders = (f"{glob.escape(library)}/ensurepip/_bundled", "/usr/share/python-wheels")
            wheels = [wheel for folder in folders for wheel in glob.glob(f"{folder}/pip-*.whl")]
            if not wheels:
                return
            _write(f"{self._linked}/pip.pth", wheels[0] + "\n")
        for name in ("pip", "pip3", os.path.basename(library).replace("python", "pip", 1)):
            if not os.path.lexists(f"{self._root}/bin/{name}"):
                _write(f"{self._root}/bin/{name}", self._script("pip._internal.cli.main", "main"), tree.EXECUTABLE)

    def _script(self, module: str, function: str) -> str:
        return _SCRIPT.format(python=f"{self._root}/bin/python", module=module, function=function)

    def _built_from_the_project(self, site: str) -> Iterator[str]:
        """The metadata folder of each package that was built from the clone or the workspace."""
        for name in os.listdir(site):
            origin = _read(f"{site}/{name}/direct_url.json") if name.endswith(".dist-info") else ""
            if origin and any(re.search(f'file://{re.escape(top)}[/"]', origin) for top in self._tops()):
                yield f"{site}/{name}"

    def _tops(self) -> list[str]:
        return [self._workspace, self._clone] if self._clone else [self._workspace]

    def _redirect(self, file: str, paths: Collection[str]) -> set[str]:
        """Point an editable install at the workspace. Return the roots that must stand in for another checkout's."""
        text = written = _read(file)
        if self._clone:
            clone = re.escape(self._clone) + r"""(?!/\.?venv/)(?=[/'"\r\n]|$)"""
            text = re.sub(clone, lambda found: self._workspace, text)
        roots: set[str] = set()
        for place in re.findall(r"""(?:^|['"])(/[^'"\r\n]+)""", text, re.MULTILINE):
            if (place + "/").startswith(self._workspace + "/"):
                continue
            # A .pth file names the directory that modules are in; an import hook names each module.
            names = os.listdir(place) if file.endswith(".pth") and os.path.isdir(place) else [os.path.basename(place)]
            found = {_root_of(re.sub(r"\.py$", "", name), paths, anywhere=False) for name in names}
            if found - {None}:
                roots.update(root for root in found if root is not None)
                text = text.replace(place, os.devnull)
        if text != written:
            os.unlink(file)
            _write(file, text)
        return roots


def _find_python(env: dict[str, str]) -> tuple[str, str, str] | None:
    """The Python that commands would start: its program, its standard library's directory and its version."""
    python = which("python", env["PATH"]) or which("python3", env["PATH"])
    if not python:
        return None
    if os.path.realpath(python) == os.path.realpath(sys.executable):
        return python, os.path.dirname(os.__file__), sys.version.split()[0]
    import subprocess

    code = "import os, sys; print(sys.executable, os.path.dirname(os.__file__), sys.version.split()[0], sep='\\n')"
    try:
        done = subprocess.run([python, "-I", "-c", code], env=env, capture_output=True, timeout=30, check=True)
        program, library, version = os.fsdecode(done.stdout).splitlines()[-3:]
    except (OSError, ValueError, subprocess.SubprocessError):  # Python 2, or a shim with nothing behind it
        return None
    return program, library, version


def _site_directories(python: str, library: str, env: dict[str, str]) -> list[str]:
    """Where that Python finds installed packages, in the order that it looks."""
    prefix = os.path.dirname(os.path.realpath(os.path.dirname(python)))
    settings = _read(f"{prefix}/pyvenv.cfg")
    prefixes = [prefix] if settings else []
    if not settings or re.search(r"(?im)^include-system-site-packages *= *true", settings):
        base = os.path.dirname(os.path.dirname(library))
        prefixes += [env["PYTHONUSERBASE"]] if "PYTHONUSERBASE" in env else []
        prefixes += ["/usr/local", base] if base == "/usr" else [base]
    patterns = (f"lib*/{os.path.basename(library)}/*-packages", "lib/python3/dist-packages")
    searches = (f"{glob.escape(top)}/{pattern}" for top in prefixes for pattern in patterns)
    return list(dict.fromkeys(os.path.realpath(site) for search in searches for site in glob.glob(search)))


def _entry_points(packages: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    for name, path in packages.items():
        if name.endswith((".dist-info", ".egg-info")):
            section = _read(f"{path}/entry_points.txt").partition("[console_scripts]")[2].partition("\n[")[0]
            yield from _ENTRY_POINT.findall(section)


def _root_of(module: str, paths: Collection[str], anywhere: bool) -> str | None:
    """The project's directory from which `module` is imported, if it has that module."""
    if not module.isidentifier() or module in _NOT_THE_PROJECT:
        return None
    for root in ("", "src/", "lib/"):
        if f"{root}{module}/__init__.py" in paths or f"{root}{module}.py" in paths:
            return root
    if not anywhere:
        return None
    found = (re.match(rf"(|.*?/){module}(/.*)?\.py$", path) for path in paths)
    return min((each[1] for each in found if each), key=len, default=None)


def _remove_copy(installed: str, source: str, paths: Collection[str]) -> None:
    """Other distributions may share a namespace package, so of that only the project's own parts go."""
    if not os.path.isdir(installed) or os.path.exists(f"{installed}/__init__.py"):
        tree.remove(installed)
        return
    names = os.listdir(installed)
    if os.path.islink(installed):
        target = os.path.realpath(installed)
        os.unlink(installed)
        os.mkdir(installed)
        for name in names:
            os.symlink(f"{target}/{name}", f"{installed}/{name}")
    own = {path[len(source) + 1 :].partition("/")[0] for path in paths if path.startswith(source + "/")}
    for name in own.intersection(names):
        _remove_copy(f"{installed}/{name}", f"{source}/{name}", paths)
    with contextlib.suppress(OSError):  # an empty directory would still import
        os.rmdir(installed)


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as handle:
        return os.fsdecode(handle.read(1 << 20))
    return ""


def _write(path: str, text: str, mode: int = tree.REGULAR) -> None:
    tree.write(path, mode, os.fsencode(text))
