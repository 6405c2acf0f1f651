"""OpenVINO, imported with its telemetry off.

It reports each import and conversion, and only a file in the user's home folder opts out. But it binds
a silent stub when its telemetry package can't be imported, so that package is hidden while it loads.
"""

import sys

_TELEMETRY = "openvino_telemetry"

_loaded = sys.modules.get(_TELEMETRY)
sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
try:
    import openvino as ov
finally:
    del sys.modules[_TELEMETRY]
    if _loaded is not None:
        sys.modules[_TELEMETRY] = _loaded

__all__ = ["ov"]
