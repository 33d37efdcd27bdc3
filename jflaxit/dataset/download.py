"""Fetch a dataset's files: checksummed, and in place only once complete."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path

from jflaxit.errors import DataError, MissingDataError


def download(base_url: str, checksums: Mapping[str, str], folder: Path) -> None:
    """Fetch each named file, which must have the given MD5 sum, into `folder`."""
    import pooch

    for name, md5 in checksums.items():
        try:
            pooch.retrieve(base_url + name, f"md5:{md5}", name, folder, progressbar=sys.stderr.isatty())
        except (OSError, ValueError) as error:
            missing = [name for name in checksums if not (folder / name).is_file()]
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise MissingDataError(
                f"{name} is not in {folder}, and downloading it failed ({cause}). "
                f"Get {', '.join(missing)} from {base_url} and put them in {folder.absolute()}."
            ) from error


def require_checksum(content: bytes, md5: str, where: object, title: str) -> None:
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise damaged(where, f"its checksum is not that of {title}")


def damaged(where: object, cause: str) -> DataError:
    return DataError(
        f"Cannot use {where}: {cause}. Delete the file to download it again, or use another folder."
    )
