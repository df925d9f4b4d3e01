"""Cross-validation by subject: every fold in one call, each a run of its own."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Unpack

from gazedata.common.errors import GazekitError, UsageError, unknown_name
from gazedata.common.files import lock_output_dir
from gazedata.common.serialization import digest
from gazedata.progress import note
from gazedata.shards.index import Shards
from gazedata.sources import source_of

from ..config import RuntimeConfig, TrainConfig, TrainingOptions, checked_seed
from ..data.splits import Splitter, labelled, select
from ..distributed import Ranks, join_ranks
from ..evaluation.compare import Comparison, write_comparison
from ..evaluation.evaluate import score
from ..reports.experiments import fold_evaluation
from ..runs.folds import PLAN_NAME, CrossValidation, Plan, begun_fold
from ..runs.run import Run, RunLocation
from ..runs.scores import Evaluation
from .defaults import Defaults
from .job import TrainingJob
from .train import Locations, open_all

SHARED_FILES_WAIT_S = 600
"""Jobs that share a folder take turns at its plan and its report."""


def crossval(
    shards: Locations,
    out: str | Path,
    *,
    model: str | None = None,
    head: RunLocation | None = None,
    init: RunLocation | None = None,
    k: int | None = None,
    folds: Sequence[str | int] = (),
    seeds: Sequence[int] = (),
    **options: Unpack[TrainingOptions],
) -> Comparison:
    """Train and score one run for each subject of the first of `shards`, and write the report.

    EYEDIAP and RT-GENE have their published folds instead and, with `k`, any dataset has that many
    folds of whole subjects. Any further shards only add training data.
    `folds` picks some, by name or by number from 0, so that several jobs can share
    `out`. Without `patience`, each fold keeps its last epoch. A finished one is never repeated.
    Under torchrun, each rank takes whole folds. The other arguments are those of `train`.
    """
    if seeds and options.get("seed") is not None:
        raise UsageError("Give either --seed or --seeds.")
    config = TrainConfig.of(options, model=model, head=head)
    datasets, folder = open_all(shards), Path(out)
    subjects = _fold_subjects(datasets[0])
    groups = _published_groups(datasets[0], subjects) if k is None else _groups(subjects, k)
    # RT-GENE sets people aside to validate all its folds.
    has_validation = k is None and bool(groups) and bool(datasets[0].of_split("val").any())
    subjects = sorted(itertools.chain(*groups.values())) or subjects
    all_folds = groups or {subject: (subject,) for subject in subjects}
    wanted = [folds] if isinstance(folds, str) else folds
    chosen = dict.fromkeys(_pick(str(fold), list(all_folds), datasets[0]) for fold in wanted)
    work = [
        (checked_seed(seed), fold)
        for seed in dict.fromkeys(seeds or [config.seed])
        for fold in chosen or all_folds
    ]
    ranks = join_ranks(patience=timedelta(days=365))  # One rank may have a whole fold more.
    with ranks.handle_dist_errors():
        ranks.barrier()  # By now, each node's first rank has checked the shards.
    mine, alone = work[ranks.rank :: ranks.world_size], Ranks(local_rank=ranks.local_rank)

    defaults = Defaults(datasets, config, folder, earlier := begun_fold(folder))
    model_init = defaults.model_init(model, head, init)
    splitter = Splitter(datasets, "gaze", model_init.lineage)
    for fold in chosen or all_folds:
        splitter.find_test_subjects(all_folds[fold])
    everyone, (name, recipe) = splitter.split(validate=False), defaults.recipe(model_init)
    fraction = recipe.data_fraction * (1 - 1 / len(all_folds))
    recipe = defaults.with_enough_steps(
        model_init, name, recipe, max(round(everyone.training_samples * fraction), 1)
    )
    code = defaults.code(model_init, recipe)
    job = TrainingJob(datasets, model_init, name, recipe, code, config, alone, len(mine))
    if not earlier:
        job.check_labels()
    scored, common = datasets[0], job.settings(everyone, 0)
    plan = Plan(scored.manifest.dataset, scored.fingerprint, tuple(subjects), common, groups)
    study = CrossValidation(folder, plan)
    with lock_output_dir(folder, PLAN_NAME, wait_s=SHARED_FILES_WAIT_S):
        study.save()
        model_init.copy_head(folder)

    for number, (seed, fold) in enumerate(mine, start=1):
        note(f"Fold {number} of {len(mine)}: {fold}, seed {seed}")
        split = splitter.split(all_folds[fold], validate=has_validation or recipe.needs_validation)
        run = job.fit(study.fold_folder(seed, fold), split.sampled(recipe.data_fraction), seed)
        evaluation = fold_evaluation(run, plan.shards_checksum)
        evaluation = evaluation or _score(run, datasets[0], config.runtime, alone)
        scores = evaluation.scores
        note(scores.failure or f"Error on {fold}: {scores.mean_error_deg:.2f} deg")

    with ranks.handle_dist_errors():
        ranks.barrier()
    with lock_output_dir(folder, PLAN_NAME, wait_s=SHARED_FILES_WAIT_S):
        return write_comparison([folder], folder)


def _fold_subjects(shards: Shards) -> list[str]:
    subjects = shards.subjects(labelled(shards, "gaze") & ~shards.of_split("test"))
    if len(subjects) < 2:
        raise GazekitError(
            f"Leaving one person out takes at least two, and {shards.folder} has {len(subjects)} "
            "outside any test split. Normalize more subjects."
        )
    return subjects


def _published_groups(shards: Shards, subjects: list[str]) -> dict[str, tuple[str, ...]]:
    """None for a dataset whose tables leave one person out, or of which only one fold is here."""
    folds = enumerate(source_of(shards.manifest.dataset.family).published_folds)
    present = {f"fold-{n}": tuple(sorted(set(names) & set(subjects))) for n, names in folds}
    groups = {fold: names for fold, names in present.items() if names}
    return groups if len(groups) > 1 else {}


def _groups(subjects: list[str], k: int) -> dict[str, tuple[str, ...]]:
    """Subjects are dealt out in the order of their hashes, so every model gets the same folds."""
    if not 2 <= k <= len(subjects):
        raise UsageError(f"--k must be from 2 to the number of subjects, {len(subjects)}.")
    shuffled, digits = sorted(subjects, key=digest), len(str(k - 1))
    return {f"fold-{n:0{digits}}": tuple(sorted(shuffled[n::k])) for n in range(k)}


def _pick(fold: str, subjects: list[str], shards: Shards) -> str:
    """By name, or by number from 0. The numbers 0 to N - 1 always cover each subject once.

    So a subject named "3" is number 3, and the other subjects take the free numbers in order.
    """
    numbers = list(map(str, range(len(subjects))))
    others = iter(sorted(set(subjects) - set(numbers)))
    numbered = {number: number if number in subjects else next(others) for number in numbers}
    if (name := shards.subject_named(fold) or fold) in subjects:
        return name
    if fold.isdecimal() and str(int(fold)) in numbered:
        return numbered[str(int(fold))]
    raise unknown_name("fold", fold, [*subjects, f"or 0 to {len(subjects) - 1}"])


def _score(run: Run, shards: Shards, runtime: RuntimeConfig, ranks: Ranks) -> Evaluation:
    selection = select(shards, "gaze", run.record.lineage, None, run.settings.test_subjects)
    evaluation, predictions = score(run, shards, selection, runtime, ranks)
    evaluation.save(predictions)
    return evaluation
