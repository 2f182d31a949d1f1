"""Earlier names, until their last callers have moved to `pending`."""

from .pending import PendingRequest as Exchange
from .pending import StreamBroken, Submit

__all__ = ["Exchange", "StreamBroken", "Submit"]
