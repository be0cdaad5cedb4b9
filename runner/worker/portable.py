"""A copy of the running interpreter that works in any Linux image, because it brings its own loader and libraries.

Run this file's source in an image that has Python: `python3 -I -S -c SOURCE DIRECTORY`. Any container that mounts the
directory can then run `command(DIRECTORY)` in place of `python`. It imports nothing from this package.
"""

from __future__ import annotations

import fcntl
import glob
import os
import re
import shutil
import subprocess
import sys
import sysconfig

# Fails in an interpreter that cannot run the worker. Debian's python3-minimal, for one, has no ctypes.
CHECK = (
    'import sys;sys.version_info>=(3,8) or sys.exit("Python 3.8 or later is needed, not "+sys.version.split()[0]);'
    'sys.implementation.name=="cpython" or sys.exit("CPython is needed");'
    "import ctypes,glob,hashlib,json,resource,select,signal,socket,typing,zlib"
)
DONE = "the interpreter is in place"
# The image's own libraries would not suit the copy's loader.
ENVIRONMENT = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": "", "LD_AUDIT": ""}

_UNUSED = (
    "*-packages",
    "__pycache__",
    "config-*",
    "ensurepip",
    "idlelib",
    "lib2to3",
    "pydoc_data",
    "test",
    "*tkinter*",
)


def command(directory: str) -> list[str]:
    return _command(f"{directory}/python")


def install(directory: str) -> None:
    """The copy appears whole or not at all, however many run at once and wherever one is killed."""
    final, partial = f"{directory}/python", f"{directory}/partial"
    lock = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.isdir(final) and not _fault(final):
            return
        for stale in (final, partial):
            shutil.rmtree(stale, ignore_errors=True)
        _copy(partial)
        fault = _fault(partial)
        if fault:
            shutil.rmtree(partial)
            raise OSError(f"the copy does not run: {fault}")
        os.rename(partial, final)
    finally:
        os.close(lock)


def _command(root: str) -> list[str]:
    return [f"{root}/lib/ld.so", "--library-path", f"{root}/lib", f"{root}/bin/python3"]


def _fault(root: str) -> str:
    """This also leaves the bytecode that the worker will load, which it could not write to a read-only mount."""
    code = f"{CHECK};import __future__,contextlib,subprocess,tarfile;assert json.__file__.startswith(sys.argv[1])"
    try:
        done = subprocess.run([*_command(root), "-I", "-S", "-c", code, root], capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return f"exit {done.returncode}: {done.stderr.decode(errors='replace')[-500:]}" if done.returncode else ""


def _copy(root: str) -> None:
    program, loader, library = os.path.realpath(sys.executable), _loader(), sysconfig.get_path("stdlib")
    # Python finds its library by this path from its own, such as ../lib64/python3.12.
    copied = os.path.join(root, *library.split("/")[-2:])
    shutil.copytree(
        library,
        copied,
        ignore=shutil.ignore_patterns(*_UNUSED),
        copy_function=shutil.copyfile,
        ignore_dangling_symlinks=True,
    )
    files = {"bin/python3": program, "lib/ld.so": loader}
    for binary in (program, *glob.glob(f"{glob.escape(library)}/lib-dynload/*.so")):
        if "tkinter" not in binary:
            listed = subprocess.run([loader, "--list", binary], capture_output=True, text=True, timeout=60).stdout
            for name, path in re.findall(r"^\s*(\S+) => (/\S+)", listed, re.MULTILINE):
                files.setdefault(f"lib/{os.path.basename(name)}", path)
    for name, source in files.items():
        os.makedirs(os.path.dirname(f"{root}/{name}"), exist_ok=True)
        shutil.copyfile(source, f"{root}/{name}")
        os.chmod(f"{root}/{name}", 0o755)


def _loader() -> str:
    with open("/proc/self/maps") as maps:
        found = re.search(r"/\S*/ld(-linux|-musl|-\d|64\.so)\S*", maps.read())
    if not found:
        raise OSError("this Python is statically linked")
    return found[0]


if __name__ == "__main__":
    os.umask(0o022)
    try:
        exec(CHECK)
        install(sys.argv[1])
    except (ImportError, OSError) as error:
        sys.exit(str(error))
    sys.stdout.write(DONE)
