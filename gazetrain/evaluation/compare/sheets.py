"""The CSV files: every benchmark in one sheet, unrounded."""

from collections.abc import Sequence

from .results import Benchmark

Sheet = tuple[list[str], list[list[object]]]

_BENCHMARK = ["benchmark", "samples_checksum"]
_INTERVAL, _NO_INTERVAL = ["interval_low_deg", "interval_high_deg"], (None, None)


def _results(benchmarks: Sequence[Benchmark]) -> Sheet:
    plain = ["mean_error_deg", "constant_error_deg", "mae_deg", "seed_sd_deg"]
    plain += ["finished_runs", "planned_runs", "size_px"]
    costs = list(vars(benchmarks[0].results[0].cost))
    header = [*_BENCHMARK, "name", "subjects", "samples", "seeds", *plain, *_INTERVAL, *costs]
    header.append("failure")
    return header, [
        [
            *_named(b),
            *(result.name, b.protocol.subjects, b.protocol.samples, len(result.seeds)),
            *(getattr(result, name) for name in plain),
            *(result.interval_deg or _NO_INTERVAL),
            *vars(result.cost).values(),
            result.failure,
        ]
        for b in benchmarks
        for result in b.results
    ]


def _subjects(benchmarks: Sequence[Benchmark]) -> Sheet:
    return [*_BENCHMARK, "name", "subject", "samples", "mean_error_deg"], [
        [*_named(b), result.name, score.name, score.samples, score.mean_error_deg]
        for b in benchmarks
        for result in b.results
        for score in result.subjects
    ]


def _differences(benchmarks: Sequence[Benchmark]) -> Sheet:
    plain = ["first", "second", "difference_deg", "subjects_where_first_is_lower"]
    return [*_BENCHMARK, *plain, *_INTERVAL], [
        [*_named(b), *(getattr(d, name) for name in plain), *(d.interval_deg or _NO_INTERVAL)]
        for b in benchmarks
        for d in b.differences
    ]


def _named(benchmark: Benchmark) -> tuple[str, str]:
    return benchmark.protocol.title, benchmark.protocol.samples_checksum


SHEETS = {"results.csv": _results, "subjects.csv": _subjects, "differences.csv": _differences}
