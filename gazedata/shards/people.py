"""Which subjects are the same person: those with one name, and those who share an image."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from .index import Mask, Shards
from .manifest import Dataset


def name_key(subject: str) -> str:
    """A spreadsheet saves 007 as 7, so leading zeros do not tell two people apart."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", subject.casefold())


def named(shards: Shards, subjects: Iterable[str]) -> Mask:
    """The samples of the subjects who may go by one of these names."""
    keys = set(map(name_key, subjects))
    return shards.among_subjects(name for name in shards.subjects() if name_key(name) in keys)


class People:
    """The subjects of several datasets, grouped into people."""

    def __init__(self, datasets: Sequence[Shards]) -> None:
        from scipy.sparse import coo_array  # Slow to import.
        from scipy.sparse.csgraph import connected_components

        # A graph with a node for each subject of each dataset.
        subjects = [(shards, name) for shards in datasets for name in shards.subjects()]
        nodes = {subject: node for node, subject in enumerate(subjects)}
        sample_nodes = [np.array([nodes[s, name] for name in s.subject_of]) for s in datasets]
        hashes = np.concatenate([shards.image_hashes for shards in datasets]).ravel()
        edges = np.concatenate(
            [_same_names(subjects), _same_images(hashes, np.concatenate(sample_nodes).repeat(2))]
        )
        graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), (len(subjects),) * 2)
        people = connected_components(graph, directed=False)[1]
        self._person_of = [people[own] for own in sample_nodes]

    def all_samples(self, masks: Sequence[Mask]) -> list[Mask]:
        """Every sample of everyone who has one in `masks`. There is a mask for each dataset."""
        chosen = [people[mask] for people, mask in zip(self._person_of, masks, strict=True)]
        return [np.isin(people, np.concatenate(chosen)) for people in self._person_of]


def _same_names(subjects: Sequence[tuple[Shards, str]]) -> np.ndarray:
    """Pairs (N, 2) of subjects who have one name in related datasets."""
    namesakes: dict[str, list[tuple[int, Dataset]]] = defaultdict(list)
    pairs = []
    for node, (shards, name) in enumerate(subjects):
        dataset, earlier = shards.manifest.dataset, namesakes[name_key(name)]
        pairs += [(node, other) for other, theirs in earlier if dataset.has_people_of(theirs)]
        earlier.append((node, dataset))
    return np.array(pairs, np.int64).reshape(-1, 2)


def _same_images(hashes: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Pairs (N, 2) of subjects who have an image with the same hash."""
    order = np.argsort(hashes)
    hashes, nodes = hashes[order], nodes[order]
    is_shared = (hashes[1:] == hashes[:-1]) & (nodes[1:] != nodes[:-1])
    return np.column_stack([nodes[1:], nodes[:-1]])[is_shared]
