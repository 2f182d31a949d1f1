"""Turns the Serve config's entries into revisions.

An entry takes effect when it is new or has changed since it was last applied. Otherwise a later
deploy stands, although Serve builds the entry again at each start and each `serve deploy`.
"""

from .observation import Application, Build, FileEntry
from .records import Record, Revision


def follow(record: Record, listed: FileEntry | None) -> None:
    if not listed:
        _drop(record)
        return
    if listed.digest != record.applied_digest:
        record.cancel_changes()
        record.applied_digest, record.is_entry_removed = listed.digest, False
        record.add(_revision_of(listed))
    for each in record.revisions:
        if each.lacks_secrets and each.file_digest == listed.digest:
            each.entry, each.lacks_secrets = listed.entry, False


def note_build(record: Record, listed: FileEntry, application: Application) -> None:
    """Record the source version from which Serve has built a config entry.

    Serve builds from the source's latest content, so control learns the version only afterwards.
    """
    if not (build := application.build) or build.file_digest != listed.digest:
        return
    if changing := record.changing:
        if changing.via == "file":
            changing.version = build.version
    elif _is_new(record, build) and (record.serving or application.is_live):
        record.add(_revision_of(listed)).version = build.version


def wants(record: Record, build: Build, as_canary: bool = False) -> bool:
    """Return whether replicas of this build should serve.

    Those of a cancelled release should not.
    """
    revisions = (
        (record.canary, record.wanted_canary) if as_canary else (record.serving, record.wanted)
    )
    if any(build.is_of(each) for each in revisions if each):
        return True
    if build.file_digest is None or build.file_digest != record.applied_digest:
        return False
    if changing := record.changing:
        return changing.via == "file"
    return _is_new(record, build)


def is_overridden(record: Record) -> bool:
    return record.overrides_file and not (record.loading and record.loading.via == "file")


def _is_new(record: Record, build: Build) -> bool:
    """Return whether Serve built the entry from content that is neither serving nor yet tried."""
    if not record.follows_file:
        return False
    if not (serving := record.serving):
        return True  # There is no revision to fall back on, so accept each of Serve's attempts.
    return not any(
        each.outcome == "cancelled" or each.version == build.version
        for each in record.revisions
        if each.file_digest == build.file_digest and each.number >= serving.number
    )


def _drop(record: Record) -> None:
    """Stop serving a name whose entry has left the Serve config, but keep its history.

    A name that was deployed at run time goes on serving.
    """
    if record.applied_digest is None:
        return
    if (loading := record.loading) and loading.file_digest:
        loading.outcome = "cancelled"
    if record.follows_file:
        if (changing := record.changing) is None or changing is not record.wanted:
            record.cancel_changes()
        record.serving_number = None
    record.applied_digest, record.is_entry_removed = None, False


def _revision_of(listed: FileEntry) -> Revision:
    return Revision(entry=listed.entry, via="file", file_digest=listed.digest)
