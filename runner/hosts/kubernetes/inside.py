"""Runs in the pod, in the process that then becomes the worker. Like the worker, it needs only Python 3.8.

Nothing here is taken on trust: the worker looks at its network and its privileges afterwards.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import resource
import socket
import struct

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_LINUX_CAPABILITY_VERSION_3 = 0x20080522


def prepare(memory: int, millicores: int, pids: int) -> dict[str, str]:
    """Close the network if the kernel allows. Report on that, and on each limit."""
    closed = _can_close_network()
    if closed:
        _close_network()
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    held = {
        "memory": any(most <= memory for most in _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes")),
        "cpus": len(quota) == 2 and quota[0] * 1000 <= millicores * quota[1],
    }
    # A sandboxed runtime keeps its cgroups out of sight, so one that is not seen may still be there.
    found = {name: "cgroup" if holds else "unverified" for name, holds in held.items()}
    found["network"] = "closed" if closed else "open"
    # Only since Linux 5.14 are a user's processes counted for each user namespace, and not for the whole node.
    if closed and [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]:
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        most = pids if hard < 0 else min(pids, hard)
        resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
        return {**found, "pids": "rlimit"}
    return {**found, "pids": "none"}


def _can_close_network() -> bool:
    """A child tries first: AppArmor may allow the namespace and deny the rest, and there is no way back."""
    child = os.fork()
    if not child:
        try:
            _close_network()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _close_network() -> None:
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
    if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "unshare")
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # A new user namespace comes with every capability in it.
    if libc.capset((ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()):
        raise OSError(ctypes.get_errno(), "capset")


def _numbers(name: str) -> list[int]:
    """Those in a file of this container's cgroup. No limit is written as `max` or -1."""
    try:
        with open(f"/sys/fs/cgroup/{name}") as file:
            return [int(word) for word in file.read().split() if word.isdecimal()]
    except OSError:
        return []
