"""Replacing a folder's shards so that its manifest is true at every moment.

A shard lies either under its own name or under a hidden, staged one that includes its hash, and
readers look in both places. New shards are staged until all are complete. Then the old ones are
staged and the new ones take their names, the manifest is replaced, and the staged files go.
"""

import itertools
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..common.files import sha256_of, writing
from .manifest import Shard

STAGED_PREFIX = ".staged-"


def staged_path(path: Path, sha256: str) -> Path:
    return path.with_name(f"{STAGED_PREFIX}{path.stem}-{sha256[:16]}")


def places(folder: Path, shard: Shard) -> tuple[Path, Path]:
    """Where the shard may lie: its staged path, and its own."""
    return staged_path(folder / shard.name, shard.sha256), folder / shard.name


def find_whole(folder: Path, shard: Shard) -> Path | None:
    return next((path for path in places(folder, shard) if not shard_fault(path, shard)), None)


def shard_fault(path: Path, shard: Shard) -> str | None:
    """How the file differs from its record, if it does."""
    if not path.is_file():
        return "is missing"
    if (size_bytes := path.stat().st_size) != shard.size_bytes:
        return f"has {size_bytes:,} bytes where the manifest says {shard.size_bytes:,}"
    return None if sha256_of(path) == shard.sha256 else "does not match its hash in the manifest"


def plan_switch(
    folder: Path, shards: Sequence[Shard], owned: Iterable[str]
) -> list[tuple[Path, Path]]:
    """The renames after which, of the files named `owned`, just `shards` are in view."""
    moves = (places(folder, shard) for shard in shards)
    arriving = [(staged, own) for staged, own in moves if staged.exists()]
    staying = {shard.name for shard in shards} - {own.name for _, own in arriving}
    leaving = set(owned) - staying
    paths = sorted(path for path in folder.glob("*.tar") if path.name in leaving)
    return [(path, staged_path(path, sha256_of(path))) for path in paths] + arriving


def rename_all(renames: Iterable[tuple[Path, Path]]) -> None:
    for old, new in renames:
        with writing(new):
            old.replace(new)


def remove_staged(folder: Path) -> None:
    for path in folder.glob(f"{STAGED_PREFIX}*"):
        path.unlink()


def is_foreign(path: Path) -> bool:
    """Whether another program wrote this. A file that is no tar at all may be a damaged shard."""
    if not path.is_file():
        return True
    try:
        with tarfile.open(path) as tar:
            members = list(itertools.islice(tar, 2))
    except (tarfile.TarError, EOFError):
        return False
    endings = zip(members, (".jpg", ".json"), strict=False)
    return any(member.mtime or not member.name.endswith(ending) for member, ending in endings)
