"""Translates each endpoint of a SageMaker account."""

from collections.abc import Sequence
from functools import partial

from ...configs import sagemaker
from ...configs.imported import Imported, Inventory
from ...configs.sagemaker import Bounds, Unreadable
from ...handlers.errors import summary
from .. import output
from .account import Account

_AT_ONCE = 4


def read(names: Sequence[str], region: str | None, profile: str | None) -> Inventory:
    try:
        account = Account(region, profile)
        names = list(dict.fromkeys(names)) or account.endpoint_names()
    except Unreadable as error:
        raise output.Unable(f"{error} Check the credentials, --region and --profile.") from None
    if not names:
        raise output.Unable(f"The account has no endpoint in {account.region}. Try --region.")
    bounds, notes = {}, []
    try:
        bounds = sagemaker.bounds(account.scalable_targets())
    except Unreadable as error:
        notes.append(f"{error} So each model has as many replicas as it has instances now.")
    work = partial(_translated, account, bounds)
    return Inventory(output.with_progress("Importing", work, names, _AT_ONCE), notes=notes)


def _translated(account: Account, bounds: Bounds, name: str) -> Imported:
    try:
        return sagemaker.translate(account, bounds, name)
    except Exception as error:  # One odd endpoint must not end the import of the others.
        reason = str(error) if isinstance(error, Unreadable) else summary(error)
        return Imported(name, needs=[reason])
