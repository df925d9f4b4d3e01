"""Writing shards, and replacing a folder's shards so that its manifest is valid at every moment.

New shards are staged under hidden names until all are complete. Then the old ones are staged, the
new ones take their names, the manifest is replaced, and the staged files are deleted.

The tar is built from `tarfile`'s headers because importing `webdataset` imports torch.
"""

import base64
import hashlib
import itertools
import os
import tarfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..common.files import partial_path, sha256_of, writing
from ..sources.base import SplitName
from .local import STAGED_PREFIX, candidate_paths, staged_path
from .manifest import HASH_ROW, INDEX_ROW, OPTIONAL_LABELS, Group, Shard, label_bit
from .sample import BLOCK_BYTES, Sample, content_hash

END_OF_TAR = bytes(2 * BLOCK_BYTES)


def write_shard(path: Path, samples: Iterable[Sample], staged: bool = False) -> Shard | None:
    """Write a tar file to `path`, or to its staged path. Without any sample, write nothing."""
    stream = iter(samples)
    first = next(stream, None)
    if first is None:
        return None
    partial = partial_path(path)  # Its staged name depends on its content.
    with writing(path):
        try:
            with partial.open("wb") as file:
                shard = _write(file, path.name, itertools.chain([first], stream))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(staged_path(path, shard.sha256) if staged else path)
        finally:
            partial.unlink(missing_ok=True)
    return shard


def _write(file: BinaryIO, name: str, samples: Iterable[Sample]) -> Shard:
    rows, hashes, sha256, end = [], [], hashlib.sha256(), 0
    group_numbers: dict[tuple[str, SplitName | None], int] = {}
    for sample in samples:
        span = sample.to_tar()
        end += file.write(span)
        sha256.update(span)
        group = group_numbers.setdefault((sample.subject, sample.split), len(group_numbers))
        present = [label for label in OPTIONAL_LABELS if getattr(sample.labels, label) is not None]
        rows.append((end, group, sum(map(label_bit, present))))
        crop_hash = content_hash(sample.jpeg)
        hashes.append((sample.raw_hash or crop_hash, crop_hash))
    end += file.write(END_OF_TAR)
    sha256.update(END_OF_TAR)

    counts = Counter(group for _, group, _ in rows)
    return Shard(
        name=name,
        size_bytes=end,
        sha256=sha256.hexdigest(),
        groups=tuple(Group(*group, counts[number]) for group, number in group_numbers.items()),
        index=base64.b64encode(np.array(rows, INDEX_ROW).tobytes()).decode(),
        image_hashes=base64.b64encode(np.array(hashes, HASH_ROW.base).tobytes()).decode(),
    )


def plan_switch(
    folder: Path, shards: Sequence[Shard], owned: Iterable[str]
) -> list[tuple[Path, Path]]:
    """The renames that give `shards` their final names and stage all other `owned` files."""
    moves = (candidate_paths(folder, shard) for shard in shards)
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
    """Whether another program wrote this. A file that is not a tar may be a damaged shard."""
    if not path.is_file():
        return True
    try:
        with tarfile.open(path) as tar:
            members = list(itertools.islice(tar, 2))
    except (tarfile.TarError, EOFError):
        return False
    endings = zip(members, (".jpg", ".json"), strict=False)
    return any(member.mtime or not member.name.endswith(ending) for member, ending in endings)
