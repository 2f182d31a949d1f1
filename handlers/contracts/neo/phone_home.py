"""Disables dlr's telemetry, which reports every import and model load to Amazon.

dlr's own switch cannot be set early enough.
"""

from __future__ import annotations


class _PhoneHome:
    @staticmethod
    def disable_feature() -> None:
        """Do nothing: scripts call this, but telemetry is already off."""


_SILENT = {"call_phone_home": lambda function: function, "PhoneHome": _PhoneHome}
MODULES = {"dlr.counter.phone_home": _SILENT}
