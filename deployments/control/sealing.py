"""Encrypts the secrets of a stored document, with a key that is derived from REHOST_STATE_KEY."""

import base64
import hashlib
import json
import os
from functools import lru_cache
from typing import TYPE_CHECKING

from ...configs.model import STATE_KEY_VARIABLE

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


def has_key() -> bool:
    return bool(os.environ.get(STATE_KEY_VARIABLE))


def seal(secrets: dict[str, str]) -> str:
    return _fernet(os.environ[STATE_KEY_VARIABLE]).encrypt(json.dumps(secrets).encode()).decode()


def unseal(token: str) -> dict[str, str]:
    """Decrypt secrets. Raises `ValueError` with a message that says how to fix the problem."""
    from cryptography.fernet import InvalidToken

    advice = "Set it to the key that the store was written with, and restart the server."
    if not has_key():
        raise ValueError(
            f"its secrets are encrypted, and {STATE_KEY_VARIABLE} is not set. {advice}"
        )
    try:
        return json.loads(_fernet(os.environ[STATE_KEY_VARIABLE]).decrypt(token))
    except (InvalidToken, TypeError, ValueError):
        raise ValueError(f"{STATE_KEY_VARIABLE} does not decrypt its secrets. {advice}") from None


@lru_cache(1)  # scrypt is slow on purpose, so that a weak key is costly to guess.
def _fernet(key: str) -> "Fernet":
    from cryptography.fernet import Fernet

    derived = hashlib.scrypt(os.fsencode(key), salt=b"rehost store 1", n=2**14, r=8, p=1, dklen=32)
    return Fernet(base64.urlsafe_b64encode(derived))
