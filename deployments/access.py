"""Who may call, and which sources may be loaded while the server runs."""

import hmac
import os
from collections.abc import Sequence
from pathlib import Path

from ..handlers import Request, secrets
from ..handlers.errors import Forbidden, Unauthorized

KEY_VARIABLE = "REHOST_API_KEY"


class ApiKey:
    def __init__(self) -> None:
        self._key = os.environ.get(KEY_VARIABLE, "")
        secrets.register([self._key])

    def check(self, request: Request) -> None:
        """Also takes the key out of the request, so that no script sees or logs it."""
        if not self._key:
            return
        scheme, _, bearer = request.headers.pop("authorization", "").partition(" ")
        session_token = request.headers.pop("x-amz-security-token", "")
        offered = bearer.strip() if scheme.lower() == "bearer" else session_token
        if not hmac.compare_digest(offered.encode("latin-1"), self._key.encode()):
            raise Unauthorized(
                "The API key is missing or wrong. Send `Authorization: Bearer KEY`, or with "
                "boto3 pass it as aws_session_token."
            )


def allowed_source(source: str, prefixes: Sequence[str]) -> str:
    """`source`, with links resolved, if it lies under one of the prefixes."""
    if "://" in source:
        if any(_is_below(source, prefix) for prefix in prefixes if "://" in prefix):
            return source
    elif os.path.isabs(source) and "\0" not in source:
        roots = [Path(prefix).resolve() for prefix in prefixes if "://" not in prefix]
        path = Path(source).resolve()
        if _stays_inside(path, roots, set()):
            return str(path)
    raise Forbidden(
        f"{source!r} is not an absolute address under the ingress's allow_sources, or it holds a "
        "link that leads out of them."
    )


def _is_below(address: str, prefix: str) -> bool:
    name = address.partition("@")[0] if address.startswith("hf://") else address
    parts, allowed = name.split("/"), prefix.rstrip("/").split("/")
    return parts[: len(allowed)] == allowed and not {".", ".."} & set(address.split("/"))


def _stays_inside(path: Path, roots: Sequence[Path], seen: set[Path]) -> bool:
    if not any(path.is_relative_to(root) for root in roots):
        return False
    if path in seen:
        return True
    seen.add(path)
    links = (
        Path(folder, name)
        for folder, folders, files in os.walk(path)
        for name in (*folders, *files)
        if Path(folder, name).is_symlink()
    )
    return all(_stays_inside(Path(os.path.realpath(link)), roots, seen) for link in links)
