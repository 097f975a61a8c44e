from lightning_gradkit.core.stats import MOST_EVENTS, RunStats
from lightning_gradkit.utils.versions import check_shape


def reloaded(state):
    check_shape(state, RunStats.SCHEMA, "The state")
    stats = RunStats()
    stats.load_state_dict(state)
    return stats


def test_the_latest_rollbacks_and_bad_samples_survive_a_checkpoint():
    stats = RunStats()
    events = [{"step": step + 5, "restored_step": step, "cause": "a NaN"} for step in range(300)]
    rows = [{"step": 1, "rank": 0, "batch_index": 1, "row": i, "dataset_index": None, "cause": ""} for i in range(300)]
    for event in events:
        stats.record_rollback(event)
    stats.record_bad_samples(rows)
    stats = reloaded(stats.state_dict())
    assert (list(stats.rollbacks), list(stats.bad_samples)) == (events[-MOST_EVENTS:], rows[-MOST_EVENTS:])
    assert stats.counts == {"rollbacks": 300}


def test_a_state_without_them_loads():
    stats = reloaded({"counts": {}, "seconds": {}, "events": [], "incidents": []})
    assert not stats.rollbacks
    assert not stats.bad_samples
