"""The settings of the HTTP service."""

import ipaddress
import socket
from typing import Self

from pydantic import Field, SecretStr, model_validator

from chartfuse.cohort.column_names import Names
from chartfuse.runtime.settings import Settings

TOKEN_VARIABLE = "CHARTFUSE_TOKEN"
_MIN_TOKEN_LENGTH = 16
_TOKEN_HINT = "python -c 'import secrets; print(secrets.token_urlsafe())' makes one"


class ServiceSettings(Settings):
    """The address, the access control and the limits of the service."""

    host: str = "127.0.0.1"
    """The address to listen on. Any address other than loopback requires a token."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on. Port 0 selects any free port."""
    token: SecretStr | None = None
    """The bearer token that clients must send."""
    allow_hosts: Names = ()
    """Additional host names by which clients reach the service."""
    max_body_mb: float = Field(default=32, gt=0)
    """The size of the largest request, in megabytes."""
    max_queue: int = Field(default=64, ge=1)
    """The maximum number of pending requests."""

    @property
    def host_names(self) -> list[str]:
        """The accepted values of the Host header. Any other suggests DNS rebinding."""
        machine_names = [] if _is_loopback(self.host) else [socket.gethostname()]
        return [
            "localhost",
            "127.0.0.1",
            "[::1]",
            format_url_host(self.host),
            *machine_names,
            *self.allow_hosts,
        ]

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if self.token is None and not _is_loopback(self.host):
            raise ValueError(
                f"other machines could reach {self.host!r}, so clients must send a token. Put one "
                f"in the environment variable {TOKEN_VARIABLE}: {_TOKEN_HINT}."
            )
        if self.token is not None and len(self.token) < _MIN_TOKEN_LENGTH:
            raise ValueError(
                f"a token needs {_MIN_TOKEN_LENGTH} characters or more: {_TOKEN_HINT}."
            )
        for name in self.allow_hosts:
            if "*" in name or "/" in name or name.rpartition("]")[2].count(":"):
                raise ValueError(f"{name!r} is not a host's name alone, such as risk.example.org.")
        return self


def format_url_host(host: str) -> str:
    """Return `host` as a URL spells it, with an IPv6 address in brackets."""
    return f"[{host}]" if ":" in host else host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
