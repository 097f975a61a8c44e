"""What deserves a look in a run, and what to try about it. A healthy run has no findings."""

from collections.abc import Iterator
from typing import Any

from lightning_gradkit.diagnosis.replay import describe_incident
from lightning_gradkit.diagnosis.rows import blames_input
from lightning_gradkit.report.rates import after_rate_jump
from lightning_gradkit.report.run import CAUSES, Run, label
from lightning_gradkit.report.symptoms import activations, gradients, loss, mistakes, schedule
from lightning_gradkit.report.symptoms.finding import FEWEST_STEPS, Finding
from lightning_gradkit.utils.messages import truncate_list

_AFTER_INCIDENT = {
    "input": "Fix or filter that data. `GradientGuard(drop_bad_samples=True)` drops such rows and names them.",
    "forward": "Look there for a log, root or exponential of an extreme value, or a division by zero.",
    "backward": "Look there for an operation with no finite slope, such as `sqrt` at 0, or a `where` over a NaN.",
}
_AFTER_ANY_INCIDENT = "Look at that step's data and at the weights before it."
_IF_ALWAYS_BAD = "No step was good, so suspect the model or all of the data, and not single samples."
_IF_NO_NAN = (
    "Some hold no NaN. If those look sound, the fault is in the model or the loss, such as the log of a zero, and "
    "dropping them only hides it."
)
_AFTER_SKIPS = {
    "nonfinite": "Check the data, the loss and the weights there.",
    "spike": "Look at the data of those steps. If it is sound, raise `spike_sigmas`, or clip in its place.",
    "empty": "Check that `training_step` returns its loss, and that the batches have labels that count.",
}


def findings(run: Run) -> list[Finding]:
    # A divergence comes first, because the errors and bad steps after it are its effects.
    blown_up = list(loss.blown_up_loss(run))
    found = blown_up[:] or list(loss.rising_loss(run))
    effects = [*_error(run), *_rollbacks(run), *_incidents(run), *_bad_steps(run)]
    if found and run.stats.counts["skipped_nonfinite"]:
        remedy = "The divergence is the likely cause."
        effects = [each._replace(remedy=remedy) for each in effects]
    found += effects
    for check in _OF_A_RUN:
        found += check(run)
    # Once the loss has blown up, the gradients' other symptoms would only point away from the learning rate.
    for suffix, history in () if blown_up else run.histories.items():
        for symptom in _OF_AN_OPTIMIZER:
            found += symptom(run, suffix, history)
    # A mistake in the code is the likely cause of all the rest.
    return [finding for check in _IN_THE_CODE for finding in check(run)] + found


def _error(run: Run) -> Iterator[Finding]:
    if run.error and not run.error.startswith("TrialPruned"):  # which is how Optuna stops a trial on purpose
        yield Finding(f"The run ended with {run.error.removesuffix('.')}.", _after_error(run.error))


def _after_error(error: str) -> str:
    if "out of memory" in error.lower() and "stops the run" not in error:
        return "Add OOMSplit, or use smaller batches with GradientAccumulation."
    return "Once its cause is dealt with, start again, or resume from a checkpoint with `ckpt_path`."


def _rollbacks(run: Run) -> Iterator[Finding]:
    if rollbacks := run.stats.rollbacks:
        jumps = [f"from step {each['step']:,} to {each['restored_step']:,}" for each in rollbacks]
        spans = [(each["restored_step"], each["step"]) for each in rollbacks]
        causes = (after_rate_jump(run, suffix, *span) for span in spans for suffix in run.histories)
        remedy = "Look at the data between those steps. If it recurs, lower the learning rate."
        if len({start for start, _ in spans}) < len(spans):
            remedy = (
                "The damage came back after a rollback, so the learning rate is the likely cause. Lower it, or set "
                "`lr_factor=0.5`, which halves it at each rollback. Else look at the data between those steps."
            )
        yield Finding(
            f"The run was damaged and rolled back {truncate_list(jumps, 5)}.",
            next(filter(None, causes), remedy),
        )


def _bad_samples(run: Run) -> Iterator[Finding]:
    if count := run.stats.counts["bad_samples"]:
        indices = sorted({row["dataset_index"] for row in run.stats.bad_samples} - {None})
        among = f" Their indices in the dataset include {', '.join(map(str, indices[:8]))}." if indices else ""
        is_data = all(blames_input(row["cause"]) for row in run.stats.bad_samples)
        yield Finding(
            f"Samples dropped for a non-finite loss or gradient: {count:,}.{among}",
            f"{'Fix or remove them in the dataset.' if is_data else _IF_NO_NAN} `bad_samples.jsonl`, in the "
            "run's folder, lists them.",
        )


def _incidents(run: Run) -> Iterator[Finding]:
    alike: dict[str, list[dict[str, Any]]] = {}
    for incident in run.stats.incidents:
        alike.setdefault(repr((incident["finding"], incident["obstacle"])), []).append(incident)
    for incident, *others in alike.values():
        steps = [str(step) for step in dict.fromkeys(each["step"] for each in others) if step != incident["step"]]
        again = f" Replays found the same at step {truncate_list(steps)}." if steps else ""
        remedy = _AFTER_INCIDENT.get((incident["finding"] or {}).get("phase", ""), _AFTER_ANY_INCIDENT)
        replay = " `replay_incident` runs the step again from its file." if incident["file"] else ""
        yield Finding(f"Step {incident['step']} was bad. {describe_incident(incident)}{again}", remedy + replay)


def _notices(run: Run) -> Iterator[Finding]:
    return map(Finding, run.stats.notices.messages.values())


def _bad_steps(run: Run) -> Iterator[Finding]:
    counts = run.stats.counts
    for cause, remedy in _AFTER_SKIPS.items():
        if skipped := counts[f"skipped_{cause}"]:
            is_always = cause == "nonfinite" and skipped > 1 and not counts["applied_steps"]
            yield Finding(f"Steps skipped for {CAUSES[cause]}: {skipped}.", _IF_ALWAYS_BAD if is_always else remedy)
    if counts["skipped_overflow"] > FEWEST_STEPS + 0.05 * counts["applied_steps"]:
        yield Finding(f"{counts['skipped_overflow']} steps overflowed fp16, more than a loss scale needs.", "Try bf16.")
    for suffix in run.histories:
        if bad := counts[f"nonfinite_applied{suffix}"]:
            yield Finding(
                f"{bad} steps were applied with a non-finite gradient{label(suffix)}.",
                "Add GradientGuard, which skips such steps and finds their cause, and resume from before the first.",
            )


def _memory(run: Run) -> Iterator[Finding]:
    counts = run.stats.counts
    if counts["oom_events"]:
        yield Finding(
            f"Batches that ran out of memory: {counts['oom_events']}, with {counts['oom_drops']} of them dropped.",
            "Use smaller batches with GradientAccumulation, or cap the length of a sample."
            if counts["oom_drops"]
            else "No data was lost. If it happens often, smaller batches with GradientAccumulation are faster.",
        )


def _unreached(run: Run) -> Iterator[Finding]:
    if run.model.unreached:
        yield Finding(
            f"These trainable parameters never got a gradient: {truncate_list(run.model.unreached)}.",
            "Look for a layer that is never called, a `detach()` or a `no_grad()`. If this is intended, set "
            "`requires_grad=False`.",
        )


_IN_THE_CODE = (mistakes.misfit_losses, mistakes.uncleared_gradients, mistakes.idle_optimizers)
# The gravest come first.
_OF_A_RUN = (
    _bad_samples,
    loss.nonfinite_loss,
    loss.confident_start,
    _notices,
    activations.exploding_activations,
    activations.dead_activations,
    _memory,
    _unreached,
)
_OF_AN_OPTIMIZER = (
    schedule.zero_rate,
    schedule.spent_rate,
    gradients.growing_norm,
    gradients.stalled_blocks,
    gradients.vanishing_gradients,
    gradients.constant_clipping,
)
