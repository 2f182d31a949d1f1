"""Ray's workers start as in a plain install, which has no pandas. That saves each 0.4 s."""

import sys

if any(word.endswith("default_worker.py") for word in getattr(sys, "orig_argv", ())):
    sys.modules["pandas"] = None
