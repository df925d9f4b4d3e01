"""The page of a comparison: the same sections for each benchmark."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from gazedata.common.errors import GazekitError
from gazedata.pages import Block, Facts, Gallery, Note, Page, Paragraph, Section, Table
from gazedata.shards.index import Shards, open_shards

from ..report import portraits, run_facts
from . import charts, tables
from .bootstrap import RESAMPLES
from .entries import Entry
from .published import LITERATURE
from .results import Benchmark, Result

WORST_FACES = 6
APART = (
    "These results differ in their samples, labels, preset or protocol. Each set has its own "
    "tables, and figures from different sets must not be compared."
)

ShardFinder = Callable[[str, str], Shards | None]


def comparison_page(benchmarks: Sequence[Benchmark], groups: Sequence[Sequence[Entry]]) -> Page:
    find = functools.cache(_unchanged_shards)  # Checking shards reads all their bytes.
    parts = [_sections(*pair, find) for pair in zip(benchmarks, groups, strict=True)]
    names = [result.name for benchmark in benchmarks for result in benchmark.results]
    title = f"Results of {names[0]}" if len(set(names)) == 1 else "Comparison of models"
    if len(benchmarks) == 1:
        return Page(title, f"On {benchmarks[0].protocol.title}.", parts[0])
    sections = [Section("", [Note(APART)])]
    for number, (benchmark, own) in enumerate(zip(benchmarks, parts, strict=True), start=1):
        blocks = [block for section in own for block in section.blocks]
        sections.append(Section(f"Set {number}: {benchmark.protocol.title}", blocks))
    return Page(title, f"On {len(benchmarks)} sets of samples.", sections)


def _sections(benchmark: Benchmark, entries: Sequence[Entry], find: ShardFinder) -> list[Section]:
    named = list(zip(benchmark.results, entries, strict=True))
    errors = [*tables.errors(benchmark), *tables.subsets(benchmark), *_published(benchmark)]
    headline = Facts(_headline(benchmark), headline=True)
    return [
        Section("", [*map(Note, benchmark.failures), headline, *map(Note, benchmark.notes)]),
        Section("Errors", errors),
        Section("Differences", [*tables.head_ablation(benchmark), *tables.differences(benchmark)]),
        Section("Subjects", [*charts.by_subject(benchmark), *tables.subjects(benchmark)]),
        Section("Cost", [*tables.costs(benchmark), *charts.by_cost(benchmark)]),
        Section("Angles", charts.by_angle(benchmark, entries)),
        Section("Training", charts.losses(benchmark, entries)),
        Section("The largest errors", [_worst_faces(*pair, find) for pair in named]),
        Section("Protocol", [Facts(_protocol_facts(benchmark))]),
        Section("Runs", [_runs_table(named)]),
    ]


def _headline(benchmark: Benchmark) -> dict[str, object]:
    protocol, best = benchmark.protocol, min(benchmark.results, key=lambda r: r.mean_error_deg)
    label = f"Lowest: {best.name}" if len(benchmark.results) > 1 else f"Mean {protocol.role} error"
    return {
        label: f"{best.mean_error_deg:.2f}°",
        "Mean baseline": f"{best.constant_error_deg:.2f}°",
        "Subjects": protocol.subjects,
        "Samples": protocol.samples,
    }


def _published(benchmark: Benchmark) -> Sequence[Block]:
    dataset = benchmark.protocol.dataset
    literature = LITERATURE.get(dataset.family)
    if benchmark.published or literature is None or dataset.rendering_seed is not None:
        return tables.published(benchmark)
    return [Paragraph(f"Published figures are left out. They need: {literature.protocol}.")]


def _worst_faces(result: Result, entry: Entry, find: ShardFinder) -> Block:
    places = dict.fromkeys((e.scores.shards, e.scores.shards_checksum) for e in entry.evaluations)
    shards = next(filter(None, (find(*place) for place in places)), None)
    order = np.argsort(-entry.predictions["error_deg"], kind="stable")
    _, firsts = np.unique(entry.predictions["key"][order], return_index=True)  # Once, of all seeds.
    rows = order[np.sort(firsts)[:WORST_FACES]]
    if shards is not None:
        with suppress(GazekitError):  # A remote shard may have left the cache.
            faces = portraits(entry.predictions, rows, shards)
            return Gallery(faces, f"The worst of {result.name}.")
    location = entry.evaluations[0].scores.shards
    return Paragraph(f"No faces for {result.name}: {location} has moved or changed.")


def _unchanged_shards(location: str, checksum: str) -> Shards | None:
    try:
        shards = open_shards(location, offline=True)  # A recorded URL has no credentials.
    except (GazekitError, OSError):
        return None
    return shards if shards.fingerprint == checksum else None


def _protocol_facts(benchmark: Benchmark) -> dict[str, object]:
    protocol = benchmark.protocol
    if protocol.folds:
        scoring = (
            "Each subject is scored by a run that was trained on all the others, at its last epoch."
        )
    elif protocol.role == "validation":
        scoring = "These subjects were not trained on, but they chose the epoch."
    else:
        scoring = "These subjects were neither trained on nor used to choose the epoch."
    if protocol.dataset.rendering_seed is None:
        terms = f"{protocol.dataset.licence}. The HTML page shows faces from the dataset."
    else:
        terms = "The faces are rendered, and show nobody."
    scope = ", within each fold" if protocol.folds else ""
    return {
        "Data": protocol.title,
        "Samples": f"{protocol.samples:,}, with the checksum {protocol.samples_checksum}",
        "Scoring": scoring,
        "Intervals": f"Percentiles of {RESAMPLES:,} seeded resamplings of the subjects, after "
        "averaging each subject's seeds. They show the luck of who was scored, not of training.",
        "Mean baseline": f"Always the mean of the scored labels{scope}.",
        "Terms": terms,
    }


def _runs_table(named: Sequence[tuple[Result, Entry]]) -> Table:
    columns = [_entry_facts(*pair) for pair in named]
    rows = [[fact, *(column[fact] for column in columns)] for fact in columns[0]]
    return Table(["", *(result.name for result, _ in named)], rows, "How each was trained.")


def _entry_facts(result: Result, entry: Entry) -> dict[str, object]:
    errors_deg = result.seed_errors_deg
    seeds = (f"{s} ({errors_deg[s]:.2f}°)" if s in errors_deg else str(s) for s in result.seeds)
    facts = {"Folder": ", ".join(result.folders)} | run_facts(entry.run)
    return facts | {"Seed": ", ".join(seeds)}
