"""Writing one shard, whole or not at all.

The tar is built from `tarfile`'s headers because importing `webdataset` imports torch.
"""

import base64
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..files import atomic_writer
from ..sources.base import Split
from .manifest import HASH_ROW, INDEX_ROW, OPTIONAL_LABELS, Group, Shard, label_bit
from .sample import BLOCK_BYTES, Sample, content_hash

END_OF_TAR = bytes(2 * BLOCK_BYTES)


def write_shard(path: Path, samples: Iterable[Sample]) -> Shard | None:
    """Write the samples to a tar file. Without any, write nothing and return None."""
    stream = iter(samples)
    first = next(stream, None)
    if first is None:
        return None

    rows, hashes, sha256 = [], [], hashlib.sha256()
    group_numbers: dict[tuple[str, Split | None], int] = {}
    with atomic_writer(path) as file:
        end = 0
        for sample in itertools.chain([first], stream):
            span = sample.to_tar()
            end += file.write(span)
            sha256.update(span)
            group = group_numbers.setdefault((sample.subject, sample.split), len(group_numbers))
            present = [name for name in OPTIONAL_LABELS if getattr(sample.labels, name) is not None]
            rows.append((end, group, sum(map(label_bit, present))))
            crop_hash = content_hash(sample.jpeg)
            hashes.append((sample.raw_hash or crop_hash, crop_hash))
        end += file.write(END_OF_TAR)
        sha256.update(END_OF_TAR)

    counts = Counter(group for _, group, _ in rows)
    return Shard(
        name=path.name,
        size_bytes=end,
        sha256=sha256.hexdigest(),
        groups=tuple(Group(*group, counts[number]) for group, number in group_numbers.items()),
        index=base64.b64encode(np.array(rows, INDEX_ROW).tobytes()).decode(),
        image_hashes=base64.b64encode(np.array(hashes, HASH_ROW.base).tobytes()).decode(),
    )
