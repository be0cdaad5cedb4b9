"""One connection through paramiko, which carries a channel for each stream."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator

import paramiko
from paramiko.agent import AgentSSH

from runner.hosts.link import silence_limit
from runner.hosts.protocol import Stream
from runner.hosts.ssh.channels import FAILURES, ChannelStream, Wire
from runner.hosts.ssh.openssh import OpenSsh
from runner.hosts.ssh.place import Unreachable, Untrusted
from runner.hosts.ssh.trust import REMEDY, Trust
from runner.hosts.streams import ProcessStream, SocketStream

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or its thread prints tracebacks


def log_in(settings: OpenSsh, trust: Trust) -> "Session | None":
    """None if only the OpenSSH client may be able to."""
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(contextlib.closing(Session(settings)))
        if not (session.greet(trust) and session.authenticate()):
            return None
        stack.pop_all()
        return session


class Session:
    def __init__(self, settings: OpenSsh) -> None:
        self._settings = settings
        self._stream = ProcessStream(settings.proxy) if settings.proxy else _dial(settings)
        self._transport = transport = paramiko.Transport(Wire(self._stream, silence_limit()))  # type: ignore[arg-type]
        transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = silence_limit()
        transport.clear_to_send_timeout = silence_limit()

    def greet(self, trust: Trust) -> bool:
        options, known = self._transport.get_security_options(), {key.split()[0] for key in trust.keys}
        ours = {"ciphers": "ciphers", "digests": "macs", "kex": "kexalgorithms", "key_types": "hostkeyalgorithms"}
        for name, setting in ours.items():
            allowed = self._settings.get(setting).split(",")
            setattr(options, name, [each for each in allowed if each in getattr(options, name)])
        options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)  # one call a packet, not three
        options.key_types = sorted(
            options.key_types, key=lambda name: ("ssh-rsa" if "rsa" in name else name) not in known
        )
        try:
            self._transport.start_client(timeout=self._settings.timeout)
            if self._transport.is_active() and not self._transport.initial_kex_done:
                raise TimeoutError(f"no answer within {self._settings.timeout:g} seconds")
            key = self._transport.get_remote_server_key()
        except paramiko.ssh_exception.IncompatiblePeer:
            return False
        except FAILURES as error:
            said = self._stream.diagnosis()
            if "Host key verification failed" in said:
                raise Untrusted(f"the key of a jump host is refused: {said}", hint=REMEDY) from None
            raise Unreachable(said or str(error) or "the server hung up") from None
        trust.check(f"{key.get_name()} {key.get_base64()}")
        return True

    def authenticate(self) -> bool:
        with contextlib.closing(_Agent(self._settings)) as agent:
            for key in _keys(self._settings, agent) if self._settings.get("pubkeyauthentication") else ():
                with contextlib.suppress(*FAILURES):
                    self._transport.auth_publickey(self._settings.get("user"), key)
                if self._transport.is_authenticated():
                    return True
        return False

    def start(self, command: str) -> Stream:
        watchdog = threading.Timer(self._settings.timeout, self._transport.close)  # exec_command has no timeout
        watchdog.daemon = True
        watchdog.start()
        try:
            channel = self._transport.open_session()
            channel.exec_command(command)
        except FAILURES as error:
            raise Unreachable(f"the server started no session: {error or 'it hung up'}") from None
        finally:
            watchdog.cancel()
        return ChannelStream(channel, silence_limit())

    def lost(self, stream: Stream) -> bool:
        return not self._transport.is_active()

    def close(self) -> None:
        self._transport.close()
        self._stream.close()


class _Agent(AgentSSH):
    """paramiko's own knows only SSH_AUTH_SOCK, and waits for ever."""

    def __init__(self, settings: OpenSsh) -> None:
        super().__init__()
        path = next(iter(settings.all("identityagent")), "SSH_AUTH_SOCK")
        path = os.environ.get(path.lstrip("$"), "") if path.startswith(("$", "SSH_AUTH_SOCK")) else path
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(silence_limit())
        if path not in ("", "none") and not settings.get("identitiesonly"):
            with contextlib.suppress(*FAILURES, ValueError):
                self._socket.connect(os.path.expanduser(path))
                self._connect(self._socket)  # type: ignore[attr-defined]

    def close(self) -> None:
        self._socket.close()


def _keys(settings: OpenSsh, agent: _Agent) -> Iterator[paramiko.PKey]:
    yield from agent.get_keys()
    for path in map(os.path.expanduser, settings.all("identityfile")):
        try:
            yield paramiko.PKey.from_path(path)
        except Exception:  # absent, encrypted or on a token: each raises its own kind, and OpenSSH may cope
            continue


def _dial(settings: OpenSsh) -> Stream:
    host, port = settings.get("hostname"), settings.get("port")
    family = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}.get(settings.get("addressfamily"))
    try:
        address = str(socket.getaddrinfo(host, port, family)[0][4][0]) if family else host
        connected = socket.create_connection((address, int(port)), settings.timeout)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except (OSError, UnicodeError) as error:
        raise Unreachable(f"{host} port {port}: {getattr(error, 'strerror', None) or error}") from None
    return SocketStream(connected)
