"""`check` in one process. support/workers/ has its checks in several, and test_tpu.py on a TPU."""

import itertools
import json
import pickle
import re
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.advised import calls, follow
from tests.support.findings import lag_of, saying, spread_of, states
from tests.support.helpers import KERAS_3, PINS_TRAINING, Counting, copies, keras
from tests.support.small_models import Gan, Stock, Sync, X, chain, dataset, deep, hidden, layers
from tf_syncnorm._commands import clusters
from tf_syncnorm._compat import models, weights
from tf_syncnorm.backends import launchers
from tf_syncnorm.model_tools.check import cures
from tf_syncnorm.model_tools.shared import job, tree

once = pytest.mark.once


_reports = []


def check(model, data=None, forward=None):
    """`sn.check`. When the test is over, `advice_runs` makes every call that it has advised."""
    data, again = itertools.tee(data) if isinstance(data, Iterator) else (data, data)
    report = sn.check(model, data, forward)
    _reports.append((report, model, again, forward))
    return report


@pytest.fixture(autouse=True)
def advice_runs(monkeypatch):
    _reports.clear()
    yield
    done = set()
    for report, model, data, forward in _reports:
        for call in calls(report):
            if (model, call) not in done:
                done.add((model, call))
                follow(f"`{call}`", model, X[:4] if data is None else data, forward)


def every_kind():
    return chain(
        Sync(name="ours"),
        Sync(name="pairs", replicas_per_group=2),
        Sync(name="wide", dtype="float64"),
        Stock(name="theirs", synchronized=True),
        Stock(name="off", trainable=False),
        Sync(name="still", frozen_statistics=True),
        sn.GroupNormalization(1, name="group"),
    )


def test_each_kind_of_layer_has_its_state_and_reach(mirrored, as_on_gpus):
    with mirrored(4).scope():
        model = every_kind()
    report = check(model)
    assert states(report) == {
        "ours": ("synchronised", 4),
        "pairs": ("synchronised", 2),
        "wide": ("synchronised", 4),
        "theirs": ("synchronised", 4),
        "off": ("frozen", 1),
        "still": ("frozen", 1),
        "group": ("group", 1),
    }
    assert (report.ok, report.backend, report.replicas) == (True, "MirroredStrategy", 4)
    assert [row.agree for row in report.layers] == [True] * 6 + [None]
    assert re.search(r"\npairs +synchronised +2 +MirroredStrategy +agree\n", str(report))


def test_the_batch_norms_of_keras_and_nothing_else_share_a_base():
    old = () if KERAS_3 else (tf.compat.v1.keras.layers.BatchNormalization,)
    assert all(issubclass(kind, models.AnyBatchNorm) for kind in (*models.STOCK_BATCH_NORMS, *old))
    assert not issubclass(layers.LayerNormalization, models.AnyBatchNorm)


def test_one_device_shares_nothing_and_is_fine():
    report = check(chain(Sync(name="ours"), Stock(name="stock")), X)
    assert states(report) == {"ours": ("synchronised", 1), "stock": ("local", 1)}
    assert (report.ok, report.backend, report.replicas) == (True, "none", 1)
    assert "nothing is shared" in str(report)
    assert saying("One replica needs no sync", report.advice)
    assert saying("batches of 32", report.advice)
    assert "no batch norm" in str(check(chain(layers.Dense(1)), X))


@once
def test_the_count_is_measured_and_not_read_from_the_settings(mirrored, monkeypatch):
    with mirrored(2).scope():
        model = chain(Sync(name="ours"))
    monkeypatch.setattr(sn.backends.strategy.InProcess, "all_sum", lambda _, sent, *__: sent)
    report = check(model)
    assert (states(report), report.ok) == ({"ours": ("local", 1)}, False)


def test_local_layers_are_findings_whose_cures_work(mirrored):
    with mirrored(2).scope():
        model = chain(
            Stock(name="forgotten"),
            Sync(name="off", synchronized=False),
            Sync(name="single", replicas_per_group=1),
            Stock(name="frozen", trainable=False),
        )
    report = check(model)
    assert list(states(report).values()) == [("local", 1)] * 3 + [("frozen", 1)]
    assert not report.ok
    assert "NOT OK" in str(report)
    for finding in report.findings:
        follow(finding, model)
    assert check(model).ok
    assert type(model.layers[-1]) is Stock


class Activates(Stock):
    def call(self, x, training=None):
        return tf.nn.relu(super().call(x, training=training))


class Centres(Stock):
    def call(self, x, training=None):
        return x - tf.reduce_mean(x, 0)


class Shares(Stock):
    def _moments(self, *args, **kwargs):
        context = tf.distribute.get_replica_context()
        return [context.all_reduce("mean", x) for x in super()._moments(*args, **kwargs)]


def test_a_subclass_gets_the_cure_that_works_for_it(mirrored):
    with mirrored(2).scope():
        mine = type("Mine", (Sync,), {})(name="mine", synchronized=False)
        model = chain(Activates(name="relu"), mine, Centres(name="own", synchronized=True))
    *curable, own = check(model).findings
    assert re.search("may be local: own.*does its own statistics.*and derive its class", own)
    for finding in curable:
        follow(finding, model)
    report = check(model, X[:8])
    assert list(states(report).values()) == [("synchronised", 2)] * 2 + [("local", None)]
    assert report.findings == (own,)


def test_a_subclass_that_shares_its_own_moments_is_measured(mirrored):
    with mirrored(2).scope():
        fused = Shares(name="fused")
        model = chain(fused, layers.Flatten(), Shares(name="flat"), shape=(1, 1, 3))
    # Keras 2's fused op never asks for the moments.
    wanted = ("synchronised", 2) if KERAS_3 else ("local", 1)
    assert states(check(model)) == {"fused": wanted, "flat": ("synchronised", 2)}


@pytest.mark.skipif(KERAS_3, reason="Only Keras 2 has `virtual_batch_size`.")
def test_no_call_is_offered_that_convert_would_refuse(mirrored):
    with mirrored(2).scope():
        (finding,) = check(chain(Stock(virtual_batch_size=2))).findings
    assert "leave it out" in finding and "sn.convert(" not in finding


def test_a_layer_that_is_not_built_yet_is_not_overlooked(mirrored):
    class Heads(keras.Model):
        def __init__(self):
            super().__init__()
            self.main, self.extra = Sync(name="main"), Stock(name="extra")

        def call(self, x, training=None):
            return self.extra(self.main(x)) if training else self.main(x)

    with mirrored(2).scope(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unbuilt state")
        model, hollow = Heads(), Heads()
        model(X)
        hollow.built = True  # As Keras 3's default `build` leaves it.
    with pytest.raises(ValueError, match="not built: call it on a batch"):
        check(hollow)
    follow(saying("are local: extra", check(model).findings), model)
    report = check(model)
    assert (report.ok, states(report)["extra"]) == (True, ("synchronised", None))
    assert saying("not measured: extra.", report.advice)


def test_data_shows_that_a_layer_is_called_for_inference_only(mirrored):
    with mirrored(2).scope():
        x, base = keras.Input([3]), chain(Stock(), Sync())
        model = keras.Model(x, base(x, training=False))
    report = check(model, X[:8])
    if PINS_TRAINING:
        assert (report.ok, list(states(report).values())) == (True, [("frozen", 1)] * 2)
        assert saying("with `training=False`", report.advice)
    else:
        assert list(states(report).values()) == [("local", 1), ("synchronised", 2)]


@once
def test_replicas_with_the_same_samples_are_not_told_to_drop_sync(mirrored):
    with mirrored(2).scope():
        advice = check(chain(Sync()), iter([np.concatenate([X[:2], X[:2]])])).advice
    assert saying("samples of its own", advice)
    assert "convert" not in "".join(advice)


@once
def test_the_command_needs_no_horovod_in_a_job_of_one_task(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "1")
    monkeypatch.setattr(clusters, "local", lambda count: count)
    assert clusters.connect(None, 3) == 3


def test_a_stock_layer_with_a_mask_is_reported_for_what_it_does(mirrored):
    class Masks(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = Stock(synchronized=True, name="norm")

        def call(self, x, training=None):
            return self.norm(x, training=training, mask=x[..., 0] < 1e9)

    x = X[:8].reshape(4, 2, 3)
    with mirrored(2).scope():
        propagates = chain(layers.Masking(), Stock(synchronized=True, name="norm"), shape=(2, 3))
        by_hand = Masks()
        by_hand(x)
    # Keras 3 drops the sync where there is a mask.
    wanted = {"norm": ("local", 1) if KERAS_3 else ("synchronised", 2)}
    assert states(check(propagates)) == states(check(by_hand, x)) == wanted


@once
def test_what_training_would_refuse_is_a_finding(mirrored):
    outside = chain(Sync(name="outside"))
    with mirrored(2).scope():
        assert saying("built outside the scope", check(outside).findings)
        model = chain(Sync(name="fine"), Sync(name="threes", replicas_per_group=3))
    report = check(model, X)
    assert saying("fail in threes. `replicas_per_group` must divide", report.findings)
    assert [row.replicas for row in report.layers] == [2, None]
    follow(report, model)
    assert check(model).ok
    assert saying("not read", report.advice)


@pytest.mark.parametrize(
    ("weight", "value", "words"),
    [
        ("moving_mean", 0.01, "drifted apart"),
        ("moving_variance", 1.01, "drifted apart"),
        ("moving_mean", np.nan, "not finite"),
        ("moving_variance", np.inf, "not finite"),
    ],
)
def test_bad_moving_statistics_on_one_replica_are_found(mirrored, weight, value, words):
    with mirrored(2).scope():
        model = chain(Sync(name="good"), Sync(name="bad"))
    copy = weights.copies(getattr(model.layers[1], weight))[1]
    copy.assign([value, *copy.numpy()[1:]])
    report = check(model)
    (finding,) = report.findings
    assert re.search(f"of bad .*{words}.*sn.recalibrate", finding)
    assert [row.agree for row in report.layers] == [True, False]


@once
def test_a_cluster_that_nothing_reaches_is_a_finding_and_training_is_refused(monkeypatch):
    model = chain(Sync(name="ours"))
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"worker": ["a", "b"]}}))
    monkeypatch.setattr(launchers, "_told", [])
    monkeypatch.setattr(sn.backends, "_factories", {})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*one of 2")
        report = check(model)
    assert states(report) == {"ours": ("local", 1)}
    assert saying("TF_CONFIG says that there are 2", report.findings)
    with pytest.raises(RuntimeError, match="one of 2"):
        model(X, training=True)


@once
def test_several_workers_go_by_the_name_that_users_know():
    strategy = object.__new__(tf.distribute.MultiWorkerMirroredStrategy)
    assert job.strategy_name(strategy) == "MultiWorkerMirroredStrategy"


@once
def test_a_backend_that_drops_a_rank_is_a_finding():
    Counting().size = 2
    report = check(chain(Sync(name="ours", backend="counting")), X)
    assert states(report) == {"ours": ("local", 1)}
    assert saying("has 2 replicas, but its sum holds the message of 1", report.findings)


@once
def test_the_messages_do_not_grow_with_the_layers():
    counts = []
    for depth in (1, 12):
        backend = Counting()
        model = chain(layers.Dense(37), *(Sync(backend="counting") for _ in range(depth)))
        check(model)
        counts.append(len(backend.messages))
    assert counts[0] == counts[1] > 0


def test_nothing_changes_and_no_layer_counts_as_used(mirrored):
    Counting()
    with mirrored(2).scope():
        spread = deep()
    for model in spread, deep(backend="counting"), deep(Stock):
        before = [copies(v) for v in model.weights]
        check(model, dataset())
        np.testing.assert_equal([copies(v) for v in model.weights], before)
        assert "fingerprints" not in vars(getattr(model.layers[0], "_identity", model))


@pytest.mark.parametrize("kind", [Sync, Stock])
def test_the_figures_match_numpy_with_a_short_last_batch(mirrored, kind, capsys):
    with mirrored(2).scope():
        model = deep(kind)
    first, last = check(model, dataset()).layers
    shards = [[X[:16], X[16:32]], [X[32:37], X[37:]]]
    together = (lambda pair: [np.concatenate(pair)]) if kind is Sync else list
    deeper = [np.split(hidden(together(pair)), [len(pair[0])]) for pair in shards]
    assert first.values == last.values == 41 / 4
    np.testing.assert_allclose(
        [first.spread, last.spread], [*map(spread_of, (shards, deeper))], 1e-4
    )
    wanted = lag_of(X), lag_of(np.concatenate(tf.nest.flatten(deeper)))
    np.testing.assert_allclose([first.lag, last.lag], wanted, 1e-4)
    assert "2/2" in capsys.readouterr().out


def test_lists_parallel_layers_shared_layers_and_frozen_ones_have_figures(mirrored):
    with mirrored(2).scope():
        x, shared = keras.Input([3]), Sync(name="shared")
        pair = [Sync(name="plain"), Sync(name="frozen", frozen_statistics=True)]
        outputs = [*Sync(name="list")([x, x + 9]), *sn.Parallel(pair, name="p")([x, x * 2])]
        model = keras.Model(x, [*outputs, shared(x), shared(x * x)])
    report = check(model, dataset(X[:32]))
    rows, halves = {row.name: row for row in report.layers}, np.split(X[:32], 2)
    wanted = {
        "list": (32, [[np.concatenate([half, half + 9]) for half in halves]]),
        "p/plain": (16, [halves]),
        "p/frozen": (16, [[2 * half for half in halves]]),
        "shared": (16, [halves, [half**2 for half in halves]]),
    }
    for name, (values, batches) in wanted.items():
        figures = values, spread_of(batches), lag_of(np.concatenate(tf.nest.flatten(batches)))
        np.testing.assert_allclose(
            [rows[name].values, rows[name].spread, rows[name].lag], figures, 1e-4
        )
        assert rows[name].replicas == (1 if name == "p/frozen" else 2)
    assert saying("frozen statistics of p/frozen", report.advice)


@once
def test_recalibrate_is_due_until_it_has_run():
    model = chain(Sync(momentum=0.9))
    assert saying("initial values", check(model, X).advice)
    model(X, training=True)
    assert saying("`sn.recalibrate(model, data)` is due", check(model, X).advice)
    sn.recalibrate(model, X)
    report = check(model, X)
    assert report.layers[0].lag < 1e-5
    assert saying("fit the data", report.advice)


@once
def test_the_advice_keeps_sync_only_where_it_is_needed(mirrored):
    images = np.random.default_rng(0).normal(size=(16, 12, 12, 3)).astype("f4")
    with mirrored(2).scope():
        body = [Sync(name="conv_1"), Sync(name="conv_2", replicas_per_group=2)]
        head = layers.GlobalAveragePooling2D(), Stock(name="head")
        model = chain(*body, *head, shape=(12, 12, 3))
    advice = check(model, dataset(images, 4)).advice
    assert saying("fewer than 16 values for each channel in head.", advice)
    assert "include='conv_*'" in saying("could do without", advice)
    for words in ("Sync is needed in head:", "could do without"):
        follow(saying(words, advice), model)
    assert [layer.synchronized for layer in (*body, head[1])] == [False, False, True]


@once
@pytest.mark.parametrize("chosen", [[0], [1], [2], [0, 3], [1, 2], [1, 2, 3], [0, 1, 2, 3]])
def test_a_pattern_converts_its_layers_and_no_others(chosen):
    odd = "bn_[1]" if KERAS_3 else "bn.1"  # Keras 2 cannot call a layer with brackets in its name.
    norms = [Stock(name=name) for name in ("bn", "bn", odd, "bn_1")]
    model = chain(norms[0], keras.Sequential(norms[1:3], name="block"), norms[3])
    follow(cures.convert_call(tree.layer_paths(model), [norms[i] for i in chosen]), model)
    assert [i for i, layer in enumerate(norms) if type(layer) is Sync] == chosen


@once
def test_any_choice_of_layers_can_be_named_whatever_names_they_share():
    rng = np.random.default_rng(0)

    def part(depth):
        name = str(rng.choice(["a", "a_1", "b", "[a]"]))
        if depth == 0 or (depth < 3 and rng.random() < 0.4):
            return Stock(name=name)
        holder = layers.Layer(name=name)
        holder.parts = [part(depth - 1) for _ in range(rng.integers(2, 4))]
        return holder

    for _ in range(20):
        found = tree.layer_paths(model := part(3))
        norms = list(tree.of_kind(found, Stock))
        assert len({tree.name(found, norm) for norm in norms}) == len(norms)
        chosen = [norm for norm in norms if rng.random() < 0.5] or norms
        follow(cures.convert_call(found, chosen), model)
        assert [norm for norm in norms if type(norm) is Sync] == chosen


class Holds(keras.Model):
    """It calls `parts` in turn, and never `spare`."""

    def __init__(self, *parts, spare=None):
        super().__init__()
        self.parts, self.spare = list(parts), spare
        self(X[:2])

    def call(self, x, training=None):
        for part in self.parts:
            x = part(x, training=training)
        return x


def test_a_network_and_its_clone_have_rows_and_cures_of_their_own(mirrored):
    with mirrored(2).scope():
        online = keras.Sequential([keras.Input([3]), Stock(name="bn")], name="net")
        model = Holds(online, target := keras.models.clone_model(online))
    target.trainable = False
    report = check(model)
    assert states(report) == {"net#1/bn": ("local", 1), "net#2/bn": ("frozen", 1)}
    follow(report, model)
    assert [type(net.layers[0]) for net in (online, target)] == [Sync, Stock]
    assert type(sn.convert(model, include="net/bn").parts[1].layers[0]) is Sync


@once
@pytest.mark.filterwarnings("ignore:.*unbuilt state")
def test_convert_is_advised_only_in_a_form_that_it_takes(mirrored):
    class Late(layers.Layer):
        def __init__(self):
            super().__init__(name="late")
            self.norm = Stock(name="inner")

        def build(self, shape):
            self.another = Stock()

    class Final(Holds):
        def __init_subclass__(cls):
            raise TypeError("It is final.")

    outside = chain(Stock(name="outside"))
    with mirrored(2).scope():
        late, final = Holds(Stock(name="used"), spare=Late()), Final(Stock())
        findings = check(outside).findings + check(final).findings + check(late).findings
    for words in "outside the strategy's scope", "`__init_subclass__`", "'late' is not built":
        assert not calls(saying(words, findings))
    follow(saying("are local: used", findings), late)
    assert type(late.parts[0]) is Sync


@once
def test_recalibrate_is_advised_with_the_arguments_that_it_needs():
    Counting()
    gan, mixed = Gan(), chain(Sync(name="a"), Sync(name="b", backend="counting"), Stock(name="c"))
    gan.score((X, X))
    for model, data, forward in (
        (gan, dataset(), gan.score),
        (mixed, dataset(X[:32]).repeat(), None),
    ):
        follow(sn.check(model, data, forward), model, data, forward)
        assert saying("fit the data", sn.check(model, data, forward).advice)


def test_a_users_class_stays_as_it_is_until_it_is_converted(mirrored):
    class Norm(Stock):
        pass

    class Block(Holds):
        pass

    class Final(Holds):
        def __init_subclass__(cls):
            raise TypeError("It is final.")

    before = [dict(vars(kind)) for kind in (Norm, Block)]
    with mirrored(2).scope():
        model = Block(Norm(), Final(Stock()), Centres(name="own"))
    sn.check(model, X[:8])
    for options in {}, {"exclude": "own"}:
        with pytest.raises(ValueError, match="`exclude`"):
            sn.convert(model, **options)
    assert [dict(vars(kind)) for kind in (Norm, Block)] == before


@once
def test_on_digits_sync_is_needed_at_1_image_a_replica_and_not_at_32(mirrored):
    """docs/benchmarks/accuracy.json has what the stock layer then does to the accuracy."""
    from examples import digits  # Late, since the ranks of every launch import this file.

    (images, _), _ = digits.load()
    with mirrored(4).scope():
        model = digits.network()
    one, many = (check(model, dataset(images, 4 * n).take(10)).advice for n in (1, 32))
    assert saying("Sync is needed", one)
    assert saying("No layer needs sync", many)


def test_bad_arguments_and_bad_data_are_named():
    with pytest.raises(TypeError, match="`model` must be"):
        check("model")
    with pytest.raises(ValueError, match="not built: call it on a batch"):
        check(keras.Sequential([Sync()]))
    model = chain(Sync(name="ours"))
    with pytest.raises(TypeError, match="`data` must be"):
        check(model, 5)
    with pytest.raises(ValueError, match="empty"):
        check(model, X[:0])
    assert saying("NaN or Inf reached ours", check(model, X * np.nan).findings)
    assert check(model, dataset(X[:8], 4).repeat()).layers[0].values == 4


@once
def test_a_report_that_was_pickled_without_its_kernels_prints():
    report = check(chain(Sync()))
    del vars(report)["kernels"], vars(report)["_why"]
    assert "Kernels: ordinary.\n" in str(pickle.loads(pickle.dumps(report)))


@once
def test_the_plot_has_a_bar_for_each_layer_and_figure(tmp_path, monkeypatch):
    report = check(chain(Sync(), Stock(), sn.GroupNormalization(1)), X[:32])
    panels = report.plot(tmp_path / "check.png").axes
    assert (tmp_path / "check.png").read_bytes().startswith(b"\x89PNG")
    assert [bar.get_width() for bar in panels[-1].patches] == [r.lag or 0 for r in report.layers]
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "tf_syncnorm.model_tools.check.plot")
    with pytest.raises(ImportError, match="pip install matplotlib"):
        report.plot()
