"""Which servers a policy's network entries admit, and at which addresses."""

import ipaddress
from collections.abc import Iterator, Sequence

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

# Loopback, private, link-local and the like; 168.63.129.16 is where Azure's machines reach their platform.
_INTERNAL = [
    ipaddress.ip_network(text)
    for text in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.0.0.0/24", "192.168.0.0/16", "224.0.0.0/3", "168.63.129.16/32"),
        *("::/96", "64:ff9b:1::/48", "fc00::/7", "fe80::/9", "ff00::/8"),
    )
]
_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")


def address_of(text: str) -> Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def is_internal(address: Address) -> bool:
    """An IPv4 address wrapped in an IPv6 one counts as itself."""
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _TRANSLATED else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return any(address in network for network in _INTERNAL)


def admitting(entries: Sequence[str], host: str, port: int) -> str | None:
    """The entry that admits a name or an address at that port."""
    address = address_of(host)
    for entry, name, only_port in _split(entries):
        if address:
            matches = address_of(name) == address
        else:
            matches = host.endswith(name[1:]) if name.startswith("*.") else host == name
        if matches and only_port in (None, port):
            return entry
    return None


def names(entries: Sequence[str]) -> set[str]:
    return {name for _, name, _ in _split(entries)}


def _split(entries: Sequence[str]) -> Iterator[tuple[str, str, int | None]]:
    for entry in entries:
        name, _, port = entry.rpartition(":")
        has_port = entry.startswith("[") or entry.count(":") == 1
        yield (entry, name.strip("[]"), int(port)) if has_port else (entry, entry, None)
