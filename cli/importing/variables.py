"""Keeps what looks like a secret out of the config that is written."""

import itertools
import re
from collections.abc import Sequence

from ...configs.imported import Imported
from ...handlers import secrets

_NAME = re.compile(
    r"PASS(WORD|WD|PHRASE)|SECRET|CREDENTIAL|(API|ACCESS|PRIVATE|LICENSE)_?KEY|CONNECTION_?STRING"
    r"|(^|[_.-])(PASS|PWD|TOKEN|KEY|AUTH|AUTHORIZATION|DSN)([_.-]?(ID|\d+))?$",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"://[^/\s:]*:[^/\s]+@|-----BEGIN |\b(hf_|sk-|ghp_|xox[bp]-|A[KS]IA|eyJ)[\w-]{16,}"
    r"|(password|pwd|secret|token|signature|api_?key)[\"']?\s*[=:]\s*\S",
    re.IGNORECASE,
)


def hide(entries: Sequence[Imported]) -> dict[str, str]:
    """Turns each into `from_env`. Returns the values, by the variable that is to hold them."""
    values: dict[str, str] = {}
    for entry in entries:
        for model, args in entry.models.items():
            for name, value in args.get("env", {}).items():
                if value and (_NAME.search(name) or _VALUE.search(value)):
                    variable = _free_name(model, name, value, values)
                    values[variable], args["env"][name] = value, {"from_env": variable}
    secrets.register(values.values())
    return values


def _free_name(model: str, name: str, value: str, taken: dict[str, str]) -> str:
    """Two models may have different secrets under one name."""
    # These would become the whole server's own.
    is_servers = name.upper().startswith(("AWS_", "RAY_", "REHOST_"))
    own = re.sub(r"\W|^(?=\d)", "_", f"{model}_{name}".upper())
    usual = [name] if name.isidentifier() and not is_servers else []
    candidates = itertools.chain(usual, [own], (f"{own}_{n}" for n in itertools.count(2)))
    return next(each for each in candidates if taken.get(each, value) == value)
