"""Normalize a whole download into shards: in parallel, resumably, and to the same bytes."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from ..common.errors import GazekitError, UsageError, counted, shortlist
from ..common.files import lock_output_dir, write_atomically, write_csv
from ..common.plugins import code_checksums
from ..common.serialization import dump_json
from ..common.signals import deferred_interrupts
from ..common.workers import library_versions, worker_pool
from ..faces.weights import DETECTOR, MESH, finder_files
from ..progress import note, progress
from ..shards.local import STAGED_PREFIX, candidate_paths, find_intact
from ..shards.manifest import (
    FORMAT_VERSION,
    JOURNAL_NAME,
    MANIFEST_NAME,
    OPTIONAL_LABELS,
    SKIPPED_NAME,
    Dataset,
    Manifest,
    Shard,
    ShardSettings,
    check_manifest_size,
    label_bit,
)
from ..shards.sample import Sample
from ..shards.writer import is_foreign, plan_switch, remove_staged, rename_all, write_shard
from ..sources import dataset_name, open_source, rendering_seed
from ..sources.base import Entry, Preset, Skip, Source
from ..sources.download import UNREADABLE
from .convert import convert
from .journal import Journal, Outcome, SampleId, lost_samples
from .plan import ShardPlan, plan_shards


@dataclass(frozen=True)
class Summary:
    manifest: Manifest
    damaged: list[Skip]
    shards_written: int
    """The others were already there, whole and up to date."""
    shards_removed: int
    samples_removed: int
    """Those that the raw files no longer give. Only `prune` removes any."""
    comparability: str | None
    """How these shards differ from those behind published tables, and how to get those."""


@dataclass(frozen=True)
class Job:
    """One shard's work, complete enough to run in another process."""

    path: Path
    source: Source
    plan: ShardPlan
    settings: ShardSettings
    versions: dict[str, str]
    earlier: list[Outcome]

    def run(self) -> tuple[Outcome, bool]:
        """Write the staged shard, unless an earlier outcome is up to date. True if written."""
        entries = self.plan.entries()
        inputs = self._hash_inputs(entries)
        for outcome in self.earlier:
            if _is_up_to_date(outcome, inputs, self.path.parent):
                return outcome, False
        skips: list[Skip] = []
        shard = write_shard(self.path, self._samples(entries, skips), staged=True)
        return Outcome(self.path.name, inputs, shard, tuple(skips)), True

    def _hash_inputs(self, entries: list[Entry]) -> str:
        files = dict.fromkeys(name for entry in entries for name in (entry.source, *entry.needs))
        stamps = list(map(self.source.download.stamp, files))
        state = ascii((self.versions, stamps)).encode()
        return hashlib.sha256(state + self.plan.packed).hexdigest()

    def _samples(self, entries: list[Entry], skips: list[Skip]) -> Iterator[Sample]:
        for result in convert(self.source, entries, self.settings.framing):
            if isinstance(result, Skip):
                skips.append(result)
            else:
                yield result


def _is_up_to_date(outcome: Outcome, inputs: str, folder: Path) -> bool:
    # A read can fail for a temporary reason, which the file's stamp does not show.
    if outcome.inputs != inputs or any(skip.reason == UNREADABLE for skip in outcome.skips):
        return False
    return outcome.shard is None or find_intact(folder, outcome.shard) is not None


def normalize_dataset(
    dataset: str,
    raw: str | Path,
    out: str | Path,
    *,
    preset: Preset | None = None,
    size_px: int = 224,
    evaluation_lists: str | Path | None = None,
    camera: str | Path | None = None,
    fov_deg: float | None = None,
    screen: str | Path | None = None,
    mirrored: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    max_damaged: float = 0.01,
    prune: bool = False,
) -> Summary:
    """Normalize the download `raw` into shards in the folder `out`.

    The preset defaults to "normalized". Already normalized datasets have only their own preset.
    For "custom", `raw` is the table, and `camera`, `fov_deg`, `screen` and `mirrored` describe its
    set-up.
    Called again, it writes only the shards that are missing, damaged or out of date. It fails
    if more than the fraction `max_damaged` of the frames cannot be used or, without `prune`, if the
    folder would lose a sample. The folder's earlier shards then stay, and new ones are not lost.
    The work goes to `workers` local processes, or to the Dask cluster at the address `scheduler`.
    """
    name, folder = dataset_name(dataset), Path(out)
    if not 0 <= max_damaged <= 1:
        raise UsageError(f"max_damaged is a fraction from 0 to 1, not {max_damaged}.")
    if scheduler is not None and workers is not None:
        raise UsageError("Give either --workers or --scheduler: a cluster has its own workers.")
    lists = Path(evaluation_lists) if evaluation_lists else None
    rig = {"camera": camera, "fov_deg": fov_deg, "screen": screen, "mirrored": mirrored or None}
    source = open_source(name, Path(raw), lists, **rig)
    preset = preset or next(iter(source.framings))
    if preset not in source.framings:
        raise UsageError(
            f"{source.title} has no preset {preset!r}. Choose {' or '.join(source.framings)}."
        )
    source.preset = preset
    if source.finds_faces:
        finder_files(DETECTOR, MESH)  # Fetched here, and not by every worker at once.
    framing = replace(source.framings[preset], size_px=size_px)
    settings = ShardSettings(preset, framing, source.follows_evaluation_lists)
    seed = rendering_seed(source.download)
    licence = source.licence if seed is None else "no dataset's terms apply: the faces are rendered"
    info = Dataset(name, source.title, source.family, licence, seed, source.already_cut)
    for message in source.listing_notes():
        note(f"{source.download}: {message}")
    plan, skips = plan_shards(source)

    with lock_output_dir(folder, MANIFEST_NAME, JOURNAL_NAME):
        journal, versions = Journal(folder, info, settings), library_versions()
        versions |= code_checksums([type(source)])  # An edited plugin rebuilds its shards.
        current = journal.current_shards()
        if not prune:
            _refuse_other_subjects(folder, current, plan)
        _claim_names(folder, journal, plan)
        if journal.manifest:  # Undo a switch that was killed halfway.
            rename_all(plan_switch(folder, current, journal.files))

        earlier = defaultdict(list)
        for outcome in journal.outcomes:
            earlier[outcome.name].append(outcome)
        absolute = folder.absolute()  # A cluster's workers run in other folders.
        jobs = [
            Job(absolute / shard, source, shard_plan, settings, versions, earlier[shard])
            for shard, shard_plan in plan.items()
        ]
        with _job_submitter(workers, scheduler, source, absolute, len(jobs)) as submit:
            outcomes, written = _run(jobs, submit, journal, f"Normalizing {info}")

        skips += [skip for outcome in outcomes for skip in outcome.skips]
        manifest = _manifest(info, settings, versions, outcomes, skips)
        manifest = replace(manifest, screens=source.screens())
        damaged = [skip for skip in skips if skip.kind == "damaged"]
        lost = lost_samples(folder, current, manifest.shards)
        if problems := _problems(manifest, damaged, max_damaged, [] if prune else lost):
            raise _failure(folder, journal, skips, problems)
        _claim_names(folder, journal, plan)  # Again: other files may have appeared meanwhile.
        _switch(folder, journal, manifest, outcomes, skips)
    written |= {shard.name for shard in set(manifest.shards) - set(current)}  # Staged earlier.
    removed = {shard.name for shard in current} - {shard.name for shard in manifest.shards}
    comparability = source.comparability(preset)
    return Summary(manifest, damaged, len(written), len(removed), len(lost), comparability)


def _refuse_other_subjects(
    folder: Path, current: Sequence[Shard], plan: dict[str, ShardPlan]
) -> None:
    """Fail before any work is done if the raw files have none of the folder's subjects."""
    subjects = {group.subject for shard in current for group in shard.groups}
    if subjects and not any(shard.subjects & subjects for shard in plan.values()):
        raise GazekitError(
            f"{folder} holds the shards of {shortlist(sorted(subjects), 3)}, and the raw files "
            "have none of these subjects. Restore the raw files, name another output folder, or "
            "pass --prune to replace those shards."
        )


def _claim_names(folder: Path, journal: Journal, plan: dict[str, ShardPlan]) -> None:
    """Record the planned names as ours, unless a file that gazekit did not write has one."""
    tars = folder.glob("*.tar")
    others = {path.name for path in tars if path.name not in journal.files or is_foreign(path)}
    staged = {s.name for s in journal.current_shards() if candidate_paths(folder, s)[0].exists()}
    needed = plan.keys() | staged
    folded = {name.lower() for name in needed}  # Some file systems ignore the letter case.
    if taken := [name for name in others if name.lower() in folded]:
        raise GazekitError(
            f"{folder / min(taken)} has the name of a shard, but this command did not write it. "
            "Move it away, or name another output folder."
        )
    journal.rewrite((journal.files | plan.keys()) - others, journal.outcomes)


@contextmanager
def _job_submitter(
    workers: int | None, scheduler: str | None, source: Source, folder: Path, jobs: int
) -> Iterator[Callable[..., Future]]:
    if scheduler is None:
        with worker_pool(workers, jobs) as pool:
            yield pool.submit
    else:
        from .cluster import cluster_pool

        with cluster_pool(scheduler, source.download, folder) as submit:
            yield submit


def _run(
    jobs: list[Job], submit: Callable[..., Future], journal: Journal, title: str
) -> tuple[list[Outcome], set[str]]:
    """The jobs' outcomes in their order, and the names of the shards that they wrote."""
    # The small jobs go last, so that every worker is busy to the end.
    by_size = sorted(jobs, key=lambda job: -job.plan.count)
    futures = {submit(job.run): job for job in by_size}
    outcomes, written = {}, set()
    with progress(title, sum(job.plan.count for job in jobs), "frames") as meter:
        for future in as_completed(futures):
            job, (outcome, is_new) = futures[future], future.result()
            outcomes[outcome.name] = outcome
            if is_new and outcome not in job.earlier:
                journal.add(outcome)
            if is_new and outcome.shard:
                written.add(outcome.name)
                if not (journal.manifest or job.earlier or job.path.exists()):
                    # It replaces nothing, so it can take its final name at once.
                    rename_all([candidate_paths(job.path.parent, outcome.shard)])
            meter.advance(job.plan.count)
    return [outcomes[job.path.name] for job in jobs], written


def _manifest(
    dataset: Dataset,
    settings: ShardSettings,
    versions: dict[str, str],
    outcomes: list[Outcome],
    skips: list[Skip],
) -> Manifest:
    shards = tuple(outcome.shard for outcome in outcomes if outcome.shard)
    bits = np.concatenate([np.empty(0, np.uint8), *(shard.rows["labels"] for shard in shards)])
    return Manifest(
        dataset,
        settings,
        versions,
        listed=len(bits) + len(skips),
        kept=len(bits),
        filtered=dict(Counter(skip.reason for skip in skips if skip.kind == "filtered")),
        damaged=dict(Counter(skip.reason for skip in skips if skip.kind == "damaged")),
        labelled={name: int(np.count_nonzero(bits & label_bit(name))) for name in OPTIONAL_LABELS},
        shards=shards,
    )


def _problems(
    manifest: Manifest, damaged: list[Skip], max_damaged: float, lost: list[SampleId]
) -> list[str]:
    """The reasons not to switch to `manifest`, each with its remedy."""
    problems = []
    if len(damaged) > max_damaged * manifest.listed:
        problems.append(
            f"{len(damaged):,} of {manifest.listed:,} frames are damaged, above the limit of "
            f"{100 * max_damaged:g}%. The first is {damaged[0]}. Restore or fix the raw files"
            f"{', or raise --max-damaged' if manifest.kept else ''}."
        )
    elif not manifest.kept:
        problems.append(f"None of the {manifest.listed:,} listed frames can be kept.")
    if lost and manifest.kept:
        subjects = shortlist(sorted({sample.subject for sample in lost}), 3)
        example = f", such as {lost[0].key}" if lost[0].key else ""
        problems.append(
            f"The raw files no longer give {len(lost):,} of the folder's samples (of {subjects}"
            f"{example}). Restore them, name another output folder, or pass --prune to remove "
            "those samples."
        )
    return problems


def _failure(
    folder: Path, journal: Journal, skips: list[Skip], problems: list[str]
) -> GazekitError:
    """Write the skips, without replacing a finished folder's list, and make the error."""
    path = folder / (STAGED_PREFIX + SKIPPED_NAME if journal.manifest else SKIPPED_NAME)
    _write_skips(path, skips)
    listed = [f"{path} lists the {counted(len(skips), 'skipped frame')}."] if skips else []
    state = "keeps its earlier shards and manifest" if journal.manifest else "is unfinished"
    outcome = f"{folder} {state}. No shard was removed, and the next run reuses any new ones."
    return GazekitError(" ".join([*problems, *listed, outcome]))


def _switch(
    folder: Path, journal: Journal, manifest: Manifest, outcomes: list[Outcome], skips: list[Skip]
) -> None:
    """Replace the folder's shards and manifest with the new ones."""
    path, content = folder / MANIFEST_NAME, dump_json(manifest, FORMAT_VERSION).encode()
    check_manifest_size(path, len(content))
    renames = plan_switch(folder, manifest.shards, journal.files)
    # Both are written before the first rename, so that a full disk cannot stop the switch halfway.
    staged_skips, staged = (folder / (STAGED_PREFIX + n) for n in (SKIPPED_NAME, MANIFEST_NAME))
    _write_skips(staged_skips, skips)
    renames.append((staged_skips, folder / SKIPPED_NAME))
    if not (path.exists() and path.read_bytes() == content):
        write_atomically(staged, content)
        renames.append((staged, path))
    with deferred_interrupts():
        rename_all(renames)
    journal.rewrite((shard.name for shard in manifest.shards), outcomes)
    remove_staged(folder)


def _write_skips(path: Path, skips: list[Skip]) -> None:
    write_csv(path, [field.name for field in fields(Skip)], (vars(s).values() for s in skips))
