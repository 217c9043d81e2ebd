"""A model that is far better on its training data."""

from kerasreg.diagnosis.rules.run import Run
from kerasreg.diagnosis.verdicts import Finding, Verdict

# A large gap is this share of the validation loss, which is then 1.5 times the training loss,
WIDE = 1 / 3
# and this share of how far training loss has fallen. Or it is this much accuracy or AUC.
NOT_TINY = 0.1
WIDE_SCORE = 0.1
# Validation loss that falls by less in the last quarter of a run will not close such a gap.
CREEP = 0.1
# Accuracy or AUC that changes by less has not moved.
STILL_SCORE = 0.02


def judge_gap(run: Run) -> Finding | None:
    val, scores = run.val, find_score_gap(run)
    if not (scores or has_loss_gap(run)):
        return None
    # Under class weights, validation loss can fall fast while the ranking gets no better.
    score_is_flat = scores and run.score and -run.score.recent_fall < STILL_SCORE
    if val.exceeds(val.recent_fall, CREEP) and not score_is_flat:
        return None
    evidence = f"Validation loss is near {val.end:.3g}"
    if val.is_falling:
        evidence = run.recent_fall
    if run.train is not None:
        evidence += f", while training loss is near {run.train.end:.3g}"
    if scores and not has_loss_gap(run):
        return Finding(Verdict.LARGE_GAP, f"{scores}. {evidence}.")
    return Finding(Verdict.LARGE_GAP, f"{evidence}; {scores}." if scores else f"{evidence}.")


def has_loss_gap(run: Run) -> bool:
    if run.train is None:
        return False
    gap = run.val.end - run.train.end
    learned = run.origin - run.train.end
    return gap > max(WIDE * abs(run.val.end), NOT_TINY * learned, run.val.margin / 2)


def find_score_gap(run: Run) -> str | None:
    """Class weights and penalties can hide a gap in the losses, but not in accuracy or AUC."""
    if run.score is None or run.train_score is None:
        return None
    if run.train_score.end - run.score.end <= max(WIDE_SCORE, run.score.margin / 2):
        return None
    name = run.curves.ranking_name
    return f"{name} is {run.score.end:.3g}, against {run.train_score.end:.3g} in training"
