"""The Linux calls that the standard library lacks."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
import sys

PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_GET_NO_NEW_PRIVS = 39
PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL = 47, 4

MACHINE = os.uname().machine if sys.maxsize > 1 << 32 else ""  # a 32-bit Python's calls have other numbers

_ADD_KEY = {"x86_64": 248, "aarch64": 217, "riscv64": 217}
_KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219}
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_KEYCTL_JOIN_SESSION_KEYRING = 1
_PR_GET_SECCOMP, _MODE_FILTER = 21, 2
_SET_MODE_FILTER = 1
_SPEC_ALLOW = 4  # or a kernel before 5.16 slows every filtered process, as a defence against Spectre

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def prctl(option: int, value: int = 0) -> int:
    return _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def inotify_init() -> int:
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_add_watch(fd: int, path: str, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(fd, os.fsencode(path), ctypes.c_uint32(mask)))


def leave_session_keyring() -> None:
    """No namespace covers the session keyring, and it may hold the user's tickets and passwords."""
    with contextlib.suppress(KeyError):
        _libc.syscall(_KEYCTL[MACHINE], _KEYCTL_JOIN_SESSION_KEYRING, None)


def add_filter(program: bytes) -> bool:
    """For this thread and all that it starts. Return whether the kernel took it."""
    code = ctypes.create_string_buffer(program)
    described = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return any(not _libc.syscall(_SECCOMP[MACHINE], _SET_MODE_FILTER, flags, described) for flags in (_SPEC_ALLOW, 0))


def is_filtered() -> bool:
    """Whether a filter stops a call that the engines' filters all refuse. The kernel itself would fault on its null."""
    try:
        if prctl(_PR_GET_SECCOMP) == _MODE_FILTER and MACHINE in _ADD_KEY:
            _checked(_libc.syscall(_ADD_KEY[MACHINE], None, None, None, None, None))
    except OSError as error:
        return error.errno in (errno.EPERM, errno.ENOSYS)
    return False
