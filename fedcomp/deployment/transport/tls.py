"""Credentials and options. Each side trusts exactly the roster's certificates."""

from __future__ import annotations

from typing import Any

import grpc

from fedcomp.deployment.trust.certificates import SERVER, SERVER_TLS_NAME
from fedcomp.deployment.trust.kit import Kit

PROTOCOL = 5

# gRPC's pings wait behind bulk data, which a slow link can hold for minutes. So they only clear
# away dead connections, and `liveness` decides who is lost.
_PING_SECONDS, _PING_TIMEOUT_SECONDS = 60, 3600
# Bulk goes in chunks, so this bounds only a header, and does not limit an upload.
_MAX_FRAME_BYTES = 2**24

Options = list[tuple[str, Any]]


def _options() -> Options:
    return [
        ("grpc.max_receive_message_length", _MAX_FRAME_BYTES),
        ("grpc.keepalive_time_ms", 1000 * _PING_SECONDS),
        ("grpc.keepalive_timeout_ms", 1000 * _PING_TIMEOUT_SECONDS),
        ("grpc.http2.ping_timeout_ms", 1000 * _PING_TIMEOUT_SECONDS),
        ("grpc.keepalive_permit_without_calls", 1),
        # By default pings stop while no data flows, and a server hangs up on frequent ones.
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def server_options() -> Options:
    # With the default, a second server could bind the port too, and take half of the parties.
    return [*_options(), ("grpc.so_reuseport", 0)]


def server_credentials(kit: Kit) -> grpc.ServerCredentials:
    trusted = "".join(party.pem for party in kit.roster.parties if party.role != SERVER)
    own = (kit.keys.tls_pem(), kit.certificate.pem.encode())
    return grpc.ssl_server_credentials([own], trusted.encode(), require_client_auth=True)


def channel_options() -> Options:
    return [
        *_options(),
        ("grpc.ssl_target_name_override", SERVER_TLS_NAME),
        ("grpc.enable_http_proxy", 0),  # The environment's proxy is never used.
        ("grpc.service_config_disable_resolution", 1),
        # A new channel would otherwise inherit the last one's ever longer wait to reconnect.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
    ]


def channel_credentials(kit: Kit) -> grpc.ChannelCredentials:
    server = kit.roster.by_name[SERVER].pem.encode()
    return grpc.ssl_channel_credentials(server, kit.keys.tls_pem(), kit.certificate.pem.encode())
