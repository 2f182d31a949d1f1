"""Reads a SageMaker account. It calls only operations that list and describe."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import boto3
from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from ...configs import Address
from ...configs.sagemaker import Described, Unreadable

# SageMaker's API allows only a few calls a second. Adaptive retries slow down when throttled.
_CLIENT_CONFIG = Config(retries={"mode": "adaptive", "max_attempts": 10}, connect_timeout=10)


class Account:
    def __init__(self, region: str | None, profile: str | None) -> None:
        with _explained("The account"):
            # The AWS command line reads AWS_REGION, and boto3 does not.
            region = region or os.environ.get("AWS_REGION") or None
            session = boto3.Session(region_name=region, profile_name=profile)
            self._s3: Any = session.client("s3", config=_CLIENT_CONFIG)
            self._sagemaker: Any = session.client("sagemaker", config=_CLIENT_CONFIG)
            self._scaling: Any = session.client("application-autoscaling", config=_CLIENT_CONFIG)
        self.region: str = self._sagemaker.meta.region_name
        self._described = cache(self._describe)

    def endpoint_names(self) -> list[str]:
        listed = _listed(self._sagemaker, "list_endpoints", "Endpoints")
        return sorted(each["EndpointName"] for each in listed)

    def describe(self, kind: str, name: str) -> Described:
        return self._described(kind, name)

    def etag(self, address: str) -> str | None:
        parsed = Address(address)
        with suppress(BotoCoreError, ClientError):  # Checking the model reports the error.
            return self._s3.head_object(Bucket=parsed.bucket, Key=parsed.key)["ETag"]
        return None

    def components(self, endpoint: str) -> list[Described]:
        listed = _listed(
            self._sagemaker,
            "list_inference_components",
            "InferenceComponents",
            EndpointNameEquals=endpoint,
        )
        return [self.describe("InferenceComponent", c["InferenceComponentName"]) for c in listed]

    def scalable_targets(self) -> list[Described]:
        return _listed(
            self._scaling,
            "describe_scalable_targets",
            "ScalableTargets",
            ServiceNamespace="sagemaker",
        )

    def _describe(self, kind: str, name: str) -> Described:
        call = getattr(self._sagemaker, xform_name(f"Describe{kind}"))
        with _explained(f"The {xform_name(kind, ' ')} {name}"):
            return call(**{f"{kind}Name": name})


def _listed(client: Any, operation: str, key: str, **filters: str) -> list[Described]:
    with _explained(f"The {xform_name(key, ' ')}"):
        pages = client.get_paginator(operation).paginate(**filters)
        return [each for page in pages for each in page[key]]


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise Unreadable(f"{subject} cannot be read: {str(error).rstrip('.')}.") from None
