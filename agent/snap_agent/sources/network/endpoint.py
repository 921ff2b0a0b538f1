"""A listener's address and allow list, validated before any socket is opened."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import parse_qsl, urlsplit

from snap_agent.errors import ConfigError, InputError
from snap_agent.sources.context import SourceOptions
from snap_agent.sources.network.format_options import QUERY_KEYS, FormatOptions
from snap_agent.sources.source import redact_url

LOOPBACK = "127.0.0.1"
NOT_ALLOWED_REASON = "its address is not on the allow list"


@dataclass(frozen=True)
class Endpoint:
    name: str  # the URL as the user wrote it
    host: str
    port: int
    format_options: FormatOptions | None
    allowed_networks: tuple[IPv4Network | IPv6Network, ...]

    @classmethod
    def parse_url(cls, name: str, options: SourceOptions) -> "Endpoint":
        """Return the endpoint for the URL `name`.

        Raises ConfigError if it is malformed, or is a non-loopback address with no access control.
        """
        try:
            url = urlsplit(name)
            if url.path.strip("/") or url.username or url.fragment:
                raise InputError(
                    "a source URL takes no path, credentials or fragment; put a secret in `token`"
                )
            query = dict(parse_qsl(url.query, keep_blank_values=True))
            if unknown_keys := query.keys() - QUERY_KEYS:
                raise InputError(f"unknown option {min(unknown_keys)}; use {', '.join(QUERY_KEYS)}")
            if not url.port:
                raise InputError(f"the URL has no port; write {url.scheme}://HOST:PORT")
            host = LOOPBACK if url.hostname in (None, "localhost") else str(url.hostname)
            is_loopback = ip_address(host).is_loopback
            format_options = FormatOptions.parse_query(query)
            if format_options and url.scheme == "rtp":  # RTP announces no rate
                format_options.resolve_format()
        except (ValueError, InputError) as error:
            raise ConfigError(f"{redact_url(name)}: {error}.") from error
        try:
            networks = tuple(ip_network(network, strict=False) for network in options.allow)
        except ValueError as error:
            raise ConfigError(f"allow: {error}. Give IP addresses or CIDR ranges.") from error
        if not (is_loopback or networks or (url.scheme == "ws" and options.token)):
            raise ConfigError(
                f"{name}: anyone on the network could send to it. List the senders with --allow"
                f"{', or set a token' if url.scheme == 'ws' else ''}."
            )
        return cls(name, host, url.port, format_options, networks)

    def is_allowed(self, sender: str) -> bool:
        """Return whether the IP address `sender` passes the allow list."""
        address = ip_address(sender)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        networks = self.allowed_networks
        return not networks or any(address in network for network in networks)
