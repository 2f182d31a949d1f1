"""Creates boto3's S3 client and translates its errors. Import this lazily: boto3 loads slowly."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import boto3
import botocore.exceptions as aws_errors
import urllib3.exceptions
from boto3.exceptions import RetriesExceededError
from botocore.config import Config

from ..errors import Missing, NoCredentials, Outage, SourceError

UNREACHABLE = (
    aws_errors.ConnectionError,
    aws_errors.HTTPClientError,
    aws_errors.IncompleteReadError,
    RetriesExceededError,
    urllib3.exceptions.SSLError,  # botocore does not wrap this error while a body is being read.
)
_NO_CREDENTIALS = (aws_errors.NoCredentialsError, aws_errors.CredentialRetrievalError)


def client(own: Mapping[str, str]) -> Any:
    """Return an S3 client. The model's AWS variables, `own`, override those of the process."""

    def of_aws(env: Mapping[str, str]) -> frozenset[tuple[str, str]]:
        return frozenset(pair for pair in env.items() if pair[0].startswith("AWS_"))

    return _client_with(of_aws(own), of_aws(os.environ))


@lru_cache(16)  # Creating a client takes longer than fetching a small archive.
def _client_with(*variables: frozenset[tuple[str, str]]) -> Any:
    own, inherited = map(dict, variables)

    def setting(*names: str) -> str | None:
        return next((env[n] for env in (own, inherited) for n in names if env.get(n)), None)

    session = boto3.Session(
        aws_access_key_id=own.get("AWS_ACCESS_KEY_ID"),
        aws_secret_access_key=own.get("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=own.get("AWS_SESSION_TOKEN"),
        profile_name=own.get("AWS_PROFILE"),
        region_name=setting("AWS_REGION", "AWS_DEFAULT_REGION"),
    )
    return session.client(
        "s3",
        endpoint_url=setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        config=Config(retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=40),
    )


# A forked process must not share its parent's connections.
os.register_at_fork(after_in_child=_client_with.cache_clear)


def status(error: Exception) -> int:
    """The HTTP status of S3's reply, or 0 if none came."""
    response = error.response if isinstance(error, aws_errors.ClientError) else {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


@contextmanager
def explained(address: str) -> Iterator[None]:
    try:
        yield
    except UNREACHABLE as error:
        raise Outage(f"{address} cannot be reached: {error}.") from None
    except _NO_CREDENTIALS as error:
        _client_with.cache_clear()  # A client looks for credentials only when it is made.
        raise NoCredentials(f"{address} cannot be used: {error}") from None
    except aws_errors.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code in ("ExpiredToken", "InvalidAccessKeyId"):
            _client_with.cache_clear()
            raise NoCredentials(
                f"S3 refused the credentials for {address} ({code}). Renew them."
            ) from None
        if status(error) >= 500 or status(error) in (408, 412, 429) or code == "RequestTimeout":
            raise Outage(f"S3 failed on {address} ({code}).") from None
        if code == "NoSuchKey":
            raise Missing(f"{address} does not exist.") from None
        raise SourceError(
            f"S3 refused {address} ({code}). Check the address, AWS_REGION, and what the "
            "node's credentials allow."
        ) from None
    except (aws_errors.BotoCoreError, ValueError) as error:
        raise SourceError(f"{address} cannot be used: {error}") from None
