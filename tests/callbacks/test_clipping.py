import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradkit import (
    AdaGC,
    AdaptiveGradientClipping,
    AutoClip,
    GradientGuard,
    GradientNormClipping,
    GradientValueClipping,
    GradKitPrecision,
    ZClip,
)
from tests.callbacks.rules import QUICK
from tests.helpers import (
    Applied,
    Given,
    Module,
    ReadsPerBatch,
    Tagger,
    adamw,
    assert_same_training,
    fit,
    flat,
    joined,
    pack_warnings,
    relative_error,
    rows,
    sgd,
    stock_fp16,
    token_batches,
    weights,
)
from tests.ranks import on_ranks, parallel, whole_weights

SHAPES = {"matrix": (3, 4), "vector": (5,), "kernel": (2, 2, 2), "scalar": ()}


class Scripted(Module):
    """A batch is the gradient itself. The weights stay as they are."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape, generator=generator)))
        self.using(sgd(0.0))

    def loss(self, batch):
        return sum((parameter * batch[name]).sum() for name, parameter in self.named_parameters())


def script(steps=300):
    generator = torch.Generator().manual_seed(1)
    batches = []
    for step in range(steps):
        level = 0.08 * (1 + 0.5 * math.sin(step / 30)) * (30 if step % 37 == 36 else 2.5 if step % 23 == 22 else 1)
        batches.append({name: level * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()})
    return batches


# The formulas again, in NumPy and float64. Each takes and yields lists of arrays.
def length(arrays, p=2):
    return np.linalg.norm(np.concatenate([a.ravel() for a in arrays]), p)


def to_norm(arrays, limit, p=2):
    return [a * min(1, limit / (length(arrays, p) + 1e-6)) for a in arrays]


def by_norm(p):
    return lambda steps: (to_norm(arrays, 0.3, p) for arrays in steps)


def by_value(steps):
    return ([a.clip(-0.1, 0.1) for a in arrays] for arrays in steps)


def agc(steps):
    values = [parameter.detach().double().numpy() for parameter in Scripted().parameters()]
    for arrays in steps:
        clipped = []
        for gradient, weight in zip(arrays, values, strict=True):
            units = len(weight) if weight.ndim > 1 else 1
            for g, w in zip(gradient.reshape(units, -1), weight.reshape(units, -1), strict=True):
                most = 0.1 * max(length([w]), 1e-3)
                clipped.append(g * most / max(length([g]), 1e-6) if length([g]) > most else g)
        yield clipped


def autoclip(steps, size=10_000):
    history = []
    for arrays in steps:
        history.append(length(arrays))
        yield to_norm(arrays, np.percentile(history[-size:], 10))


def zclip(steps):
    warmup = []
    for arrays in steps:
        n = length(arrays)
        if len(warmup) < 25:
            warmup.append(n)
            mu, v = np.mean(warmup), np.var(warmup)
            yield to_norm(arrays, 1.0)
            continue
        s = (n - mu) / (math.sqrt(v) + 1e-6)
        x = mu + 2.5**2 * math.sqrt(v) / s if s > 2.5 else n
        yield to_norm(arrays, min(x, 1.0))
        mu = 0.97 * mu + 0.03 * x
        v = 0.97 * v + 0.03 * (x - mu) ** 2


def adagc(steps):
    gamma = np.full(len(SHAPES), np.inf)
    for step, arrays in enumerate(steps):
        if step < 100:
            arrays = to_norm(arrays, 1.0)
            gamma = np.minimum(gamma, [length([a]) for a in arrays])
        else:
            arrays = [a * min(1, 1.04 * g / length([a])) for a, g in zip(arrays, gamma, strict=True)]
            gamma = 0.99 * gamma + 0.01 * np.array([length([a]) for a in arrays])
        yield arrays


RULES = {
    "norm": (lambda: GradientNormClipping(0.3), by_norm(2)),
    "norm-1": (lambda: GradientNormClipping(0.3, 1), by_norm(1)),
    "norm-3.5": (lambda: GradientNormClipping(0.3, 3.5), by_norm(3.5)),
    "norm-inf": (lambda: GradientNormClipping(0.3, "inf"), by_norm(np.inf)),
    "value": (lambda: GradientValueClipping(0.1), by_value),
    "agc": (lambda: AdaptiveGradientClipping(0.1), agc),
    "autoclip": (AutoClip, autoclip),
    "autoclip-bounded": (lambda: AutoClip(history_size=40), lambda steps: autoclip(steps, 40)),
    "zclip": (ZClip, zclip),
    "adagc": (AdaGC, adagc),
}


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_its_formula_and_is_not_poisoned(rule):
    make, formula = RULES[rule]
    batches, applied = script(), Applied()
    bad = {0: math.nan, 12: math.inf, 150: math.nan}
    mixed = list(batches)
    for position, value in bad.items():
        mixed.insert(position, {name: torch.full(shape, value) for name, shape in SHAPES.items()})

    class Healing(Scripted):
        def on_train_batch_start(self, *_):
            self.load_state_dict(Scripted().state_dict())

    fit(Healing(), mixed, make(), applied)
    found = [gradient for position, gradient in enumerate(applied.gradients) if position not in bad]
    wanted = [flat(map(torch.tensor, a)) for a in formula([[t.double().numpy() for t in b.values()] for b in batches])]
    assert max(relative_error(*pair) for pair in zip(found, wanted, strict=True)) < 1e-5
    assert sum(relative_error(a, flat(b.values())) > 0.01 for a, b in zip(found, batches, strict=True)) >= 8


def trained(rule, model=None, **options):
    model = model or Tagger()
    fit(model, token_batches([9, 3, 20, 1, 14, 2]), QUICK[rule](), **options)
    return weights(model)


@pytest.mark.parametrize("rule", QUICK)
@pytest.mark.parametrize(
    ("options", "fused", "tolerance"),
    [
        (lambda: {"precision": "bf16-mixed"}, True, 3e-2),
        (lambda: {"plugins": stock_fp16(1024.0)}, False, 5e-3),
        (lambda: {"plugins": stock_fp16(1024.0)}, True, 5e-3),
        (lambda: {"plugins": GradKitPrecision(init_scale=1024)}, True, 5e-3),
        (lambda: {"plugins": GradKitPrecision("16-true", init_scale=1024)}, False, 3e-2),
    ],
    ids=["bf16-fused", "fp16", "fp16-fused", "our-fp16-fused", "our-16-true"],
)
def test_each_rule_sees_true_gradients_in_every_precision(rule, options, fused, tolerance):
    runs = []
    for extra in (options(), {}):
        applied = Applied()
        fit(Tagger().using(sgd(0.0, fused=fused)), token_batches([9, 3, 20, 1]), QUICK[rule](), applied, **extra)
        runs.append(torch.cat(applied.gradients))
    assert relative_error(*runs) < tolerance


@pytest.mark.parametrize("options", [{"precision": "bf16-mixed"}, {"plugins": stock_fp16(256.0)}])
def test_fused_adamw_is_clipped_to_one(options):
    applied = Applied()
    fit(Given(2).using(adamw(fused=True)), rows([30, 40]), GradientNormClipping(1), applied, **options)
    assert applied.gradients[0].tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("rule", QUICK)
def test_sparse_gradients_are_clipped_as_if_dense(rule):
    assert_same_training(trained(rule, Tagger(sparse=True)), trained(rule), Tagger(), 1e-4)


@pytest.mark.parametrize("rule", QUICK)
def test_manual_optimisation_keeps_state_for_each_optimizer(rule):
    class Pair(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.players = nn.ModuleList([Tagger(), Tagger("sum")])

        def configure_optimizers(self):
            return [sgd()(player.parameters()) for player in self.players]

        def training_step(self, batch):
            for player, optimizer in zip(self.players, self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(player.loss(batch))
                optimizer.step()

    assert torch.equal(trained(rule, Pair()), torch.cat([trained(rule), trained(rule, Tagger("sum"))]))


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_every_rule_acts_on_the_whole_gradient_across_ranks(kind):
    data = [token_batches([12] * 5, seed=rank) for rank in range(2)]
    names = [name for name in QUICK if (kind, name) != ("fsdp1", "agc")]

    def run(rank):
        found = {}
        for name in names:
            model = Tagger()
            found[name] = whole_weights(fit(model, data[rank], QUICK[name](), GradientGuard(), **parallel(kind, model)))
        if kind == "fsdp1":
            with pytest.raises(ValueError, match="FSDP2"):
                fit(Tagger(), data[rank], QUICK["agc"](), **parallel(kind))
        return found

    first, second = on_ranks(2, run)
    for name in names:
        model = Tagger()
        fit(model, [joined(pair) for pair in zip(*data, strict=True)], QUICK[name]())
        assert torch.equal(first[name], second[name])
        assert_same_training(first[name], weights(model), Tagger(), 1e-4)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("value", [1e20, 1e30])
def test_huge_finite_gradients_are_clipped_not_zeroed(value):
    applied = Applied()
    fit(Given(4), rows([value] * 4), GradientNormClipping(1), GradientGuard(), applied)
    assert applied.gradients[0].tolist() == pytest.approx([0.5] * 4)


def test_groups_get_their_own_thresholds_in_any_order():
    def run(order):
        applied = Applied()
        clippers = [
            GradientNormClipping(1, groups=["matrix", "vector"]),
            GradientNormClipping(2, groups={"rest": ["kernel", "scalar"]}),
            GradientValueClipping(0.6, groups="kernel"),
            GradientNormClipping(100),
        ]
        fit(Scripted(), [{name: torch.ones(shape) for name, shape in SHAPES.items()}], *clippers[::order], applied)
        return applied.gradients[0]

    matrix, vector, rest = run(1).split([12, 5, 9])
    assert [float(part.norm()) for part in (matrix, vector, rest)] == pytest.approx([1, 1, (8 * 0.36 + 1) ** 0.5])
    assert torch.equal(run(1), run(-1))


def test_agc_leaves_excluded_parameters_alone():
    applied = Applied()
    batch = {name: torch.ones(shape) for name, shape in SHAPES.items()}
    fit(Scripted(), [batch], AdaptiveGradientClipping(exclude=["matrix"]), applied)
    assert applied.gradients[0][:12].eq(1).all()
    assert applied.gradients[0][12:].lt(0.1).all()


def test_adagc_is_not_pinned_by_a_zero_norm_or_a_late_tensor():
    batches = [{name: torch.full(shape, 0.1) for name, shape in SHAPES.items()} for _ in range(8)]
    batches[1]["matrix"] = torch.zeros(SHAPES["matrix"])

    class Late(Scripted):
        def on_train_batch_start(self, batch, batch_idx):
            self.vector.requires_grad_(batch_idx >= 5)

    applied = Applied()
    fit(Late(), batches, AdaGC(warmup_steps=3), applied)
    assert applied.gradients[-1].tolist() == pytest.approx([0.1] * 26)


@pytest.mark.usefixtures("accelerator_paths")
@pytest.mark.parametrize("rule", QUICK)
@pytest.mark.parametrize("guarded", [False, True])
def test_on_an_accelerator_clipping_reads_nothing_and_the_guard_once(rule, guarded):
    reads = ReadsPerBatch()
    guard = [GradientGuard(spike_sigmas=6)] if guarded else []
    fit(Tagger(), token_batches([9] * 5), QUICK[rule](), *guard, reads, log_every_n_steps=50)
    assert reads.counts == [int(guarded)] * 5


@pytest.mark.parametrize("value", [None, "", 0, -1, math.nan, "big", True])
@pytest.mark.parametrize(
    ("rule", "argument"),
    [
        (GradientNormClipping, "max_norm"),
        (GradientValueClipping, "max_value"),
        (AdaptiveGradientClipping, "ratio"),
        (ZClip, "z_threshold"),
        (ZClip, "alpha"),
        (AdaGC, "max_norm"),
        (AutoClip, "history_size"),
    ],
)
def test_a_bad_threshold_is_named(rule, argument, value):
    with pytest.raises(ValueError, match=f"`{argument}` must be"):
        rule(**{argument: value})


def test_the_trainers_own_clipping_is_refused():
    with pytest.raises(ValueError, match="Remove `gradient_clip_val`"):
        fit(Given(), rows(1), ZClip(), gradient_clip_val=1.0)


@pytest.mark.usefixtures("both_paths")
def test_an_overflow_that_one_rule_hides_does_not_reach_the_next():
    rule, model = AutoClip(), Given().using(adamw(fused=True))
    fit(model, rows(1, math.inf, 1), GradientValueClipping(50), rule, plugins=GradKitPrecision())
    assert rule.state_dict()["states"]["0/"]["seen"] == 2


@pytest.mark.parametrize(("size", "is_throttled"), [(1e-6, True), (0.5, False)])
def test_a_rule_that_keeps_the_gradient_next_to_zero_says_so(size, is_throttled):
    with pack_warnings() as said:
        fit(Given(), rows(size, *[1.0] * 320), AdaGC())
    assert ["AdaGC may have learned its limit" in text for text in said] == [True] * is_throttled


def test_a_fixed_limit_that_has_always_cut_as_much_is_no_news():
    fit(model := Given(), rows(*[1000.0] * 250), ZClip())
    assert model.weight.item() == pytest.approx(-250)
