"""Leave one person out: every fold in one call, each a run of its own."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Unpack

from gazedata.common.errors import GazekitError, UsageError, unknown_name
from gazedata.common.files import lock_output_dir
from gazedata.progress import note
from gazedata.shards.index import Shards, fetch_shards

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
from .train import Locations, open_all
from .trainer import Trainer

SHARED_FILES_WAIT_S = 600
"""Jobs that share a folder take turns at its plan and its report."""


def crossval(
    shards: Locations,
    out: str | Path,
    *,
    model: str | None = None,
    head: RunLocation | None = None,
    init: RunLocation | None = None,
    folds: Sequence[str | int] = (),
    seeds: Sequence[int] = (),
    **options: Unpack[TrainingOptions],
) -> Comparison:
    """Train and score one run for each subject of the first of `shards`, and write the report.

    Any further shards only add training data. `folds` picks some subjects, by name or by number
    from 0, so that several jobs can share `out`. Each fold keeps its last epoch, and a finished
    one is never repeated. Under torchrun, each rank takes whole folds. The other
    arguments are those of `train`.
    """
    if seeds and options.get("seed") is not None:
        raise UsageError("Give either --seed or --seeds.")
    config = TrainConfig.of(options, model=model, head=head)
    datasets, folder = open_all(shards), Path(out)
    subjects, folds = _fold_subjects(datasets[0]), [folds] if isinstance(folds, str) else folds
    work = [
        (checked_seed(seed), subject)
        for seed in dict.fromkeys(seeds or [config.seed])
        for subject in dict.fromkeys(
            _pick(str(fold), subjects, datasets[0]) for fold in folds or subjects
        )
    ]
    ranks = join_ranks(patience=timedelta(days=365))  # One rank may have a whole fold more.
    mine, alone = work[ranks.rank :: ranks.world_size], Ranks(local_rank=ranks.local_rank)
    defaults = Defaults(datasets, config, folder, begun_fold(folder))
    model_init = defaults.model_init(model, head, init)
    splitter = Splitter(datasets, "gaze", model_init.lineage)
    for _, subject in work:
        splitter.find_test_subjects([subject])
    everyone = splitter.split(validate=False)
    fold_samples = round(everyone.training_samples * (1 - 1 / len(subjects)))
    name, recipe = defaults.recipe(model_init, fold_samples)
    trainer = Trainer(datasets, model_init, name, recipe, config, alone, planned_runs=len(mine))
    common = trainer.settings(everyone, 0)
    plan = Plan(datasets[0].manifest.dataset, datasets[0].fingerprint, tuple(subjects), common)
    study = CrossValidation(folder, plan)
    with lock_output_dir(folder, PLAN_NAME, wait_s=SHARED_FILES_WAIT_S):
        study.save()
        model_init.copy_head(folder)
    fetch_shards(datasets, everyone.training)

    for number, (seed, subject) in enumerate(mine, start=1):
        note(f"Fold {number} of {len(mine)}: {subject}, seed {seed}")
        split = splitter.split([subject], validate=False)
        run = trainer.fit(study.fold_folder(seed, subject), split, seed)
        evaluation = fold_evaluation(run, plan.shards_checksum)
        evaluation = evaluation or _score(run, datasets[0], config.runtime, alone)
        scores = evaluation.scores
        note(scores.failure or f"Error on {subject}: {scores.mean_error_deg:.2f} deg")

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


def _pick(fold: str, subjects: list[str], shards: Shards) -> str:
    """By name, or by number from 0. The numbers 0 to N - 1 always cover each subject once.

    So a subject named "3" is number 3, and the other subjects take the free numbers in order.
    """
    numbers = list(map(str, range(len(subjects))))
    others = iter(sorted(set(subjects) - set(numbers)))
    numbered = {number: number if number in subjects else next(others) for number in numbers}
    if (name := shards.subject_named(fold)) in subjects:
        return str(name)
    if fold.isdecimal() and str(int(fold)) in numbered:
        return numbered[str(int(fold))]
    raise unknown_name("fold", fold, [*subjects, f"or 0 to {len(subjects) - 1}"])


def _score(run: Run, shards: Shards, runtime: RuntimeConfig, ranks: Ranks) -> Evaluation:
    selection = select(shards, "gaze", run.record.lineage, None, run.settings.test_subjects)
    evaluation, predictions = score(run, shards, selection, runtime, ranks)
    evaluation.save(predictions)
    return evaluation
