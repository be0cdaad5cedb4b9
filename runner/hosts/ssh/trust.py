"""Whether a machine's key is the one that is expected. Nothing here writes to known_hosts."""

import os
import re
import shlex

from runner.hosts.link import silence_limit
from runner.hosts.ssh import programs
from runner.hosts.ssh.openssh import OpenSsh
from runner.hosts.ssh.place import Untrusted, fingerprint, public_key

REMEDY = "Check the key with the machine's owner. Then accept it with plain `ssh`, or pin it as `host_key`."
PIN_REMEDY = "Someone may be intercepting the connection. If the machine was rebuilt, correct `host_key`."


class Trust:
    def __init__(self, settings: OpenSsh) -> None:
        self._place = settings.place
        host, port = settings.get("hostname"), settings.get("port")
        self._name = settings.get("hostkeyalias") or (host if port == "22" else f"[{host}]:{port}")
        self.keys: dict[str, str] = {}  # each with the file that lists it
        self.has_authority = False
        self._revoked: set[str] = set()
        if self._place.host_key:
            self.keys[self._place.host_key] = ""
            return
        files = _files(settings.get("userknownhostsfile")) + _files(settings.get("globalknownhostsfile"))
        for file in files:
            self._read(file, self._name)
        self._exact = bool(self.keys)
        if not self.keys and self._name == f"[{host}]:{port}":  # ssh then accepts an entry without the port
            for file in files:
                self._read(file, host)

    def check(self, key: str) -> None:
        shown = f"{self._place.target} ({key.split()[0]} {fingerprint(key)})"
        if key in self._revoked:
            raise Untrusted(f"the key of {shown} is revoked", hint="Give the machine a new key.")
        if key in self.keys:
            return
        if self._place.host_key:
            raise Untrusted(f"the key of {shown} is not the pinned one", hint=PIN_REMEDY)
        if self._exact:
            forget = shlex.join(["ssh-keygen", "-R", self._name, "-f", next(iter(self.keys.values()))])
            hint = f"Someone may be intercepting the connection. If the machine was rebuilt, run `{forget}`. {REMEDY}"
            raise Untrusted(f"the key of {shown} has changed", hint=hint)
        raise Untrusted(f"the key of {shown} is unknown", hint=f"{REMEDY} It offered: {key}")

    def _read(self, file: str, name: str) -> None:
        """ssh-keygen matches hashed names, wildcards and negations as ssh does; paramiko does not."""
        for line in programs.run("ssh-keygen", ["ssh-keygen", "-F", name, "-f", file], silence_limit()).out.split("\n"):
            marker = line.split()[0] if line.strip() else "#"
            if marker.startswith("#") or not (key := public_key(line)):
                continue
            if marker == "@revoked":
                self._revoked.add(key)
            elif marker == "@cert-authority":
                self.has_authority = True
            else:
                self.keys.setdefault(key, file)


def _files(listed: str) -> list[str]:
    """`ssh -G` separates paths with spaces, and does not quote those that hold one."""
    paths = [os.path.expanduser(path) for path in re.split(" (?=[/~])", listed)]
    return [
        file for path in paths for file in ([path] if os.path.isfile(path) else path.split()) if os.path.isfile(file)
    ]
