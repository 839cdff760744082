"""The blobs that a session refers to, and their paths."""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from opstore.errors import CorruptDataError
from opstore.model.image import Image
from opstore.store.directory import Store
from opstore.store.session import Session


class BlobReference(NamedTuple):
    """The role of a blob, and the original path of its file."""

    kind: str
    """binary, debug or source."""
    name: str


def list_image_blobs(images: Iterable[Image]) -> dict[str, BlobReference]:
    """Return the blobs that `images` refer to, by content hash."""
    references = {}
    for image in images:
        for path, (content_hash, _) in image.source.source_hashes.items():
            references[content_hash] = BlobReference("source", path)
        for content_hash in image.source.debug_hashes.values():
            references[content_hash] = BlobReference("debug", image.name)
        if image.source.binary_hash:
            references[image.source.binary_hash] = BlobReference("binary", image.name)
    return references


def list_referenced_blobs(session: Session) -> dict[str, BlobReference]:
    """Return the blobs that the segments of `session` refer to, by content hash."""
    references: dict[str, BlobReference] = {}
    for segment in session.open_segments():
        references |= list_image_blobs(segment.images)
    return references


def list_missing_blobs(store: Store, session: Session) -> dict[str, BlobReference]:
    """Return the blobs that `session` refers to and `store` does not have, by content hash."""
    return {
        content_hash: reference
        for content_hash, reference in list_referenced_blobs(session).items()
        if not store.find_blob(content_hash)
    }


def create_blob_finder(store: Store, session: Session) -> Callable[[str], str | None]:
    """Return a lookup from content hash to path, in `store` and then in the session's archive."""
    find_in_session = session.find_blob
    return lambda content_hash: (
        store.find_blob(content_hash) or (find_in_session and find_in_session(content_hash)) or None
    )


def check_blob(path: str, content_hash: str) -> None:
    """Raise `CorruptDataError` unless the SHA-256 of the file at `path` is `content_hash`."""
    with open(path, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != content_hash:
            raise CorruptDataError(
                path, "it does not match its hash. Remove it, and run `opstore symbolize`."
            )
