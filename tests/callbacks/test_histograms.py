import math
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.distributed.fsdp import ShardingStrategy
from torch.utils.tensorboard import SummaryWriter

from lightning_gradkit import (
    GradientHistogramLogger,
    GradientNormClipping,
    GradientStatsLogger,
    TensorHistogram,
)
from lightning_gradkit.histograms.host import LONG
from lightning_gradkit.histograms.threads import PACK
from tests.helpers import (
    Given,
    MemoryLogger,
    ReadsPerBatch,
    Tagger,
    adamw,
    fit,
    flat,
    pack_warnings,
    read_events,
    rows,
    sgd,
    stock_fp16,
    token_batches,
)
from tests.ranks import on_ranks, parallel


def histogram_of(*tensors, **options):
    metric = TensorHistogram(**options)
    for tensor in tensors:
        metric.update(tensor)
    return metric.compute()


def assert_counts(edges, counts, values):
    """Every value lies in a bucket that counts it, and a bucket that counts any is at most 10% wide."""
    values, edges, counts = np.sort(values), np.asarray(edges), np.asarray(counts, dtype=int)
    assert counts.sum() == len(values)
    assert (edges[0], edges[-1]) == (values[0], values[-1])
    lower, upper = np.repeat(edges[:-1], counts), np.repeat(edges[1:], counts)
    assert (lower <= values).all()
    assert (values <= upper).all()
    assert (upper - lower <= 0.1 * np.abs(values))[np.abs(values) > 1e-37].all()


def layouts(tensor):
    return [
        tensor,
        tensor.t(),
        tensor[::2, 1::3],
        tensor[0, 0],
        tensor[:0],
        tensor[:1].expand(3, -1),
        tensor.relu().to_sparse(),
    ]


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_every_value_is_counted_in_any_dtype_and_layout(dtype, seed):
    torch.manual_seed(seed)
    decades = {torch.float16: 3, torch.float64: 250}.get(dtype, 30)
    values = torch.randn(40, 30, dtype=torch.float64) * 10 ** (decades * (2 * torch.rand(40, 30).double() - 1))
    for tensor in layouts(values.to(dtype)):
        histogram = histogram_of(tensor)
        if tensor.numel():
            assert_counts(histogram.edges, histogram.counts, flat([tensor]).numpy())
        assert histogram.count == tensor.numel()


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("threads", "dtype"), [(3, torch.float32), (3, torch.float64), (16, torch.float32), (16, torch.float64)]
)
def test_many_chunks_on_threads_with_bad_values_among_them(seed, threads, dtype, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng = random.Random(seed)
    tensors = [torch.randn(rng.choice([7, 5000, 700_000]), dtype=dtype) + rng.choice([-9, 0, 9]) for _ in range(8)]
    tensors[3][:5] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, math.inf])
    metric = TensorHistogram()
    metric.update(*tensors, None)
    histogram, values = metric.compute(), flat(tensors)
    assert (histogram.nan, histogram.inf) == (2, 3)
    assert_counts(histogram.edges, histogram.counts, values[values.isfinite()].numpy())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [LONG - 1, LONG, LONG + 1, PACK + LONG + 3])
def test_random_bits_are_counted_up_to_both_ends_of_a_long_view(dtype, length):
    torch.manual_seed(length)
    values = torch.randint(256, (dtype.itemsize * (length + 2),), dtype=torch.uint8).view(dtype)[1:-1]
    values[0], values[-1] = torch.finfo(dtype).max, torch.finfo(dtype).min
    values[values.isnan()] = math.nan  # quiet ones, as arithmetic gives
    values[values.abs() < torch.finfo(dtype).tiny] = 0  # the metric places a subnormal only roughly
    histogram = histogram_of(values)
    assert (histogram.nan, histogram.inf) == (values.isnan().sum(), values.isinf().sum())
    assert_counts(histogram.edges, histogram.counts, values[values.isfinite()].double().numpy())


@pytest.mark.parametrize("fails", [False, True])
def test_counting_leaves_the_number_of_threads_as_it_was(fails, monkeypatch):
    def bincount(*args, real=torch.bincount, **kwargs):
        if fails:
            raise MemoryError
        return real(*args, **kwargs)

    monkeypatch.setattr(torch, "bincount", bincount)

    def run(rank):
        torch.set_num_threads(3)
        with pytest.raises(MemoryError) if fails else nullcontext():
            histogram_of(torch.ones(4_000_000))
        with ThreadPoolExecutor(1) as fresh:
            return torch.get_num_threads(), fresh.submit(torch.get_num_threads).result()

    # In a process of its own, because this one must have no team of threads when it forks ranks.
    assert on_ranks(1, run) == [(3, 3)]


def test_complex_values_magnitudes_and_quantiles():
    values = torch.randn(5000, dtype=torch.complex64)
    histogram = histogram_of(values.conj())
    assert_counts(histogram.edges, histogram.counts, flat([values.real, -values.imag]).numpy())
    assert histogram.quantile(0.9) == pytest.approx(float(flat([values.real, -values.imag]).quantile(0.9)), rel=0.04)
    magnitudes = histogram_of(torch.tensor([0.0, -1e-9, 1e-9, 1e3]), log10=True)
    assert magnitudes.count == 3
    assert [magnitudes.quantile(0.5), magnitudes.quantile(1)] == pytest.approx([-9, 3], abs=0.03)


def test_the_metric_resets_calls_forward_and_sums_over_ranks():
    metric = TensorHistogram()
    assert metric(torch.tensor([1.0, 2.0])).count == 2
    assert metric(torch.tensor([-3.0])).quantile(1) == -3
    assert repr(metric.compute()) == "Histogram(count=3, min=-3, max=2, nan=0, inf=0)"
    metric.reset()
    assert metric.compute().count == 0
    for found in on_ranks(2, lambda rank: repr(histogram_of(torch.tensor([rank - 0.5, math.nan])))):
        assert found == "Histogram(count=2, min=-0.5, max=0.5, nan=2, inf=0)"


def logged(model, batches, *callbacks, **options):
    logger = TensorBoardLogger("logs")
    fit(model, batches, *callbacks, logger=logger, **options)
    return read_events(logger.log_dir)


def assert_event(event, values):
    found = event.histogram_value
    assert found.num == len(values)
    assert_counts([found.min, *found.bucket_limit], found.bucket, values.numpy())


def test_tensorboard_gets_each_blocks_gradients_and_weights():
    batches = token_batches([9] * 5)
    events = logged(Tagger(), batches, GradientHistogramLogger(2))
    groups = ["embed", "layers.0", "layers.1", "head"]
    kinds = ["gradients", "gradients_log10", "weights"]
    assert set(events.Tags()["histograms"]) == {f"{kind}/{group}" for kind in kinds for group in groups}
    assert [event.step for event in events.Histograms("gradients/head")] == [0, 2, 4]
    wanted = Tagger()
    wanted.loss(batches[0]).backward()
    for group in groups:
        parameters = list(wanted.get_submodule(group).parameters())
        assert_event(events.Histograms(f"gradients/{group}")[0], flat(p.grad for p in parameters))
        assert_event(events.Histograms(f"weights/{group}")[0], flat(parameters))


def test_a_writer_of_the_users_own_gets_each_histogram():
    class Renaming(SummaryWriter):
        def add_histogram_raw(self, tag, *args, **kwargs):
            super().add_histogram_raw(f"own/{tag}", *args, **kwargs)

    class OwnLogger(TensorBoardLogger):
        experiment = Renaming("own")

    values = torch.randn(500)
    fit(Given(500), rows(values.tolist()), GradientHistogramLogger(), logger=OwnLogger("logs"))
    OwnLogger.experiment.close()
    assert_event(read_events("own").Histograms("own/gradients/weight")[0], values.double())


def test_tensorboard_gets_log10_magnitudes_to_within_10_percent():
    values = torch.randn(5000) * 10 ** (-8 * torch.rand(5000))
    events = logged(Given(5000), rows(values.tolist()), GradientHistogramLogger())
    found = events.Histograms("gradients_log10/weight")[0].histogram_value
    edges, counts = 10 ** np.array([found.min, *found.bucket_limit]), np.array(found.bucket, dtype=int)
    lower, upper, magnitudes = np.repeat(edges[:-1], counts), np.repeat(edges[1:], counts), np.sort(values.abs())
    assert ((lower * (1 - 1e-9) <= magnitudes) & (magnitudes <= upper * (1 + 1e-9))).all()
    assert (upper <= 1.1 * lower).all()


@pytest.mark.parametrize(("when", "largest"), [("before_clipping", 4), ("after_clipping", 1)])
@pytest.mark.parametrize("by_trainer", [False, True])
def test_before_or_after_clipping(when, largest, by_trainer):
    clipping, options = ([], {"gradient_clip_val": 1}) if by_trainer else ([GradientNormClipping(1)], {})
    events = logged(Given(), rows(4), GradientHistogramLogger(when=when), *clipping, **options)
    assert events.Histograms("gradients/weight")[0].histogram_value.max == pytest.approx(largest)


def test_what_kills_or_fools_add_histogram():
    events = logged(Given(2), rows([math.nan] * 2, [1e25, math.inf]), GradientHistogramLogger(1, weights=False))
    assert [(e.step, e.value) for e in events.Scalars("gradients_nan/weight")] == [(0, 2), (1, 0)]
    assert events.Scalars("gradients_inf/weight")[1].value == 1
    assert events.Histograms("gradients/weight")[0].histogram_value.max == pytest.approx(1e25)

    events = logged(Given(), rows(1e-9), GradientHistogramLogger(), precision="bf16-true")
    assert events.Histograms("gradients/weight")[0].histogram_value.max == pytest.approx(1e-9, rel=0.01)

    events = logged(Given().using(adamw(fused=True)), rows(1), GradientHistogramLogger(), plugins=stock_fp16())
    assert events.Histograms("gradients/weight")[0].histogram_value.max == 1


def test_sparse_frozen_unused_and_empty_parameters():
    model = Tagger(sparse=True).using(lambda ps: sgd()([p for p in ps if p.requires_grad]))
    model.head.requires_grad_(False)
    model.unused, model.empty = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(0))
    batches = [{"tokens": torch.tensor([[1, 1, 2]]), "labels": torch.tensor([[0, 1, 2]])}]
    events, dense = logged(model, batches, GradientHistogramLogger(), GradientStatsLogger()), Tagger()
    dense.loss(batches[0]).backward()
    assert_event(events.Histograms("gradients/embed")[0], flat([dense.embed.weight.grad]))
    tags = set(events.Tags()["histograms"])
    assert {"weights/head", "weights/unused"} <= tags
    assert not {"gradients/head", "gradients/unused", "weights/empty"} & tags


def test_no_logger_gives_one_warning():
    with pack_warnings() as texts:
        fit(Given(), rows(1, 2, 3), GradientHistogramLogger(1))
    assert len(texts) == 1
    assert "no logger" in texts[0]


def test_a_pattern_that_matches_nothing_suggests_near_names():
    with pytest.raises(ValueError, match="'layer.1' in `groups` matches no parameter. Did you mean 'layers.1'"):
        logged(Tagger(), token_batches([4]), GradientHistogramLogger(groups=["layer.1"]))


@pytest.mark.usefixtures("accelerator_paths")
def test_a_logging_step_makes_a_fixed_number_of_reads_and_other_steps_none():
    def reads(depth):
        model, counter = Tagger(), ReadsPerBatch()
        model.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))
        callbacks = GradientHistogramLogger(3), GradientStatsLogger(), counter
        fit(model, token_batches([4] * 3), *callbacks, logger=MemoryLogger(), log_every_n_steps=3)
        return counter.counts

    assert reads(1) == reads(20) == [4, 0, 1]


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(
    ("kind", "options"),
    [("ddp", {}), ("fsdp1", {}), ("fsdp1", {"sharding_strategy": ShardingStrategy.NO_SHARD}), ("fsdp2", {})],
)
def test_ranks_write_once_what_one_process_would(kind, options):
    def build():
        model = Tagger().using(sgd(0.5))
        model.layers.append(nn.Sequential(nn.Linear(8, 1), nn.Linear(1, 8)))  # some shards are empty
        return model

    batches = token_batches([9])

    def run(rank):
        model = build()
        callbacks = GradientHistogramLogger(), GradientStatsLogger(), GradientNormClipping(0.1)
        fit(
            model, batches, *callbacks, logger=TensorBoardLogger("ranks", version=0), **parallel(kind, model, **options)
        )

    on_ranks(2, run)
    found = read_events("ranks/lightning_logs/version_0")
    wanted = logged(build(), batches, GradientHistogramLogger(), GradientStatsLogger(), GradientNormClipping(0.1))
    assert set(found.Tags()["histograms"]) == set(wanted.Tags()["histograms"])
    for tag in wanted.Tags()["histograms"]:
        assert [e.histogram_value for e in found.Histograms(tag)] == [wanted.Histograms(tag)[0].histogram_value]
    for tag in wanted.Tags()["scalars"]:
        if "time" not in tag:
            assert [e.value for e in found.Scalars(tag)] == pytest.approx([wanted.Scalars(tag)[0].value], rel=1e-5)
