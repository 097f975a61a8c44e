"""What the tests of `DivergenceRollback` share."""

import functools

from lightning_gradkit import DivergenceRollback
from tests.healing import Classifier, States, accuracy, blobs
from tests.helpers import fit, pack_warnings


@functools.cache
def clean_accuracy(steps=60):
    fit(model := Classifier(), blobs(steps))
    return accuracy(model)


def run(model, batches, *callbacks, rollback=None, **options):
    """The rollbacks of a run, each checked to have restored the very bits of its snapshot, and the warnings."""
    rollback, states = rollback or DivergenceRollback(20), States()
    with pack_warnings() as texts:
        fit(model, batches, *callbacks, rollback, states, **options)
    events = list(rollback._run_state.stats.rollbacks)
    for event in events:
        if event["restored_step"] in states.at:
            states.assert_restored(event)
    return [(event["step"], event["restored_step"]) for event in events], texts
