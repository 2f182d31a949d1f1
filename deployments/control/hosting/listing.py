"""Filters, sorts and pages the replies of the `List` operations."""

import base64
import json
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ....configs.sagemaker import Described
from ...requests.hosting_call import AwsError

FIELDS = """SortBy SortOrder NextToken MaxResults NameContains CreationTimeBefore CreationTimeAfter
    LastModifiedTimeBefore LastModifiedTimeAfter StatusEquals"""

_USUAL_PAGE = 10


def listed(noun: str, summaries: Iterable[Described], request: Described) -> Described:
    """Build a `List` reply. With the noun Endpoint, it has Endpoints, each with an EndpointName."""
    name, status = f"{noun}Name", f"{noun}Status"
    filters: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
        "NameContains": (name, lambda own, part: part.lower() in own.lower()),
        "StatusEquals": (status, operator.eq),
        "EndpointNameEquals": ("EndpointName", operator.eq),
        "VariantNameEquals": ("VariantName", operator.eq),
        "CreationTimeBefore": ("CreationTime", operator.lt),
        "CreationTimeAfter": ("CreationTime", operator.ge),
        "LastModifiedTimeBefore": ("LastModifiedTime", operator.lt),
        "LastModifiedTimeAfter": ("LastModifiedTime", operator.ge),
    }
    tests = [(*filters[key], value) for key, value in request.items() if key in filters]
    kept = [each for each in summaries if all(fits(each[k], value) for k, fits, value in tests)]
    by = {"Name": name, "Status": status}.get(request.get("SortBy", ""), "CreationTime")
    is_descending = request.get("SortOrder", "Descending") == "Descending"
    return page(f"{noun}s", kept, request, [by, name], _USUAL_PAGE, is_descending)


def page(
    key: str,
    items: Iterable[Described],
    request: Described,
    order: list[str],
    usual_size: int = 50,
    is_descending: bool = False,
) -> Described:
    """Return one page of the sorted items.

    NextToken holds the last item's sort key rather than an offset, so a caller who deletes the
    listed items skips none.
    """

    def place(item: Described) -> list[Any]:
        return [item[each] for each in order]

    items = sorted(items, key=place, reverse=is_descending)
    if token := request.get("NextToken"):
        comes_later = operator.lt if is_descending else operator.gt
        try:
            last = json.loads(base64.urlsafe_b64decode(token))
            items = [each for each in items if comes_later(place(each), last)]
        except (ValueError, TypeError, RecursionError):
            raise AwsError(
                "NextToken must be that of an earlier reply, in the same order."
            ) from None
    size = max(request.get("MaxResults", usual_size), 1)
    if len(items) <= size:
        return {key: items}
    token = base64.urlsafe_b64encode(json.dumps(place(items[size - 1])).encode()).decode()
    return {key: items[:size], "NextToken": token}
