from tests.approval.cheating import refused, relay

__all__ = ["refused", "relay"]
