"""Planted truths. Where it can, a test also runs without the part that it is about, and sees that fail."""

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import auroc_of, feature_cohort, planted_cohort

import histomsi
from histomsi.errors import InputError
from histomsi.methods import checkpoints
from histomsi.methods.method import Cohort
from histomsi.methods.recipe import XDeepRecipe
from histomsi.methods.tile_features import TileFeatures, TileIndex
from histomsi.methods.xdeep.ablation import Adversaries
from histomsi.methods.xdeep.sampling import BagSampler
from histomsi.methods.xdeep.scorer import Judge, new_network
from histomsi.networks.xdeep import masked_loss, squared_correlation
from histomsi.slides.feature_files import Features, write_feature_file
from histomsi.slides.layout import Layout

SMALL = {"width": 32, "heads": 2, "layers": 1, "steps": 150, "batch_tiles": 256, "rate": 3e-3, "dropout": 0}
TINY = SMALL | {"steps": 10, "width": 8}


def train(tmp_path, bags, table, settings=None, recipe="E7", **options):
    options = {"target": "msi", "folds": 0} | options
    return histomsi.train(
        bags, tmp_path / "run", clinical=table, recipe=recipe, settings=SMALL | (settings or {}), **options
    )


def predict(tmp_path, training, bags, table=None, **options):
    return histomsi.predict(bags, tmp_path / "new", model=tmp_path / "run", clinical=table, **options)


def stained(agreement):
    """A weak true signal, and a strong stain that goes with the label in so many patients."""

    def plant(bag, label, rng):
        site = label if rng.random() < agreement else 1 - label
        bag[:, 0] += 0.55 * label
        bag[:, 1:5] += 1.5 * site
        return {"site": "AB"[site]}

    return plant


@pytest.mark.parametrize("recipe", ["E7", "xdeep"])
def test_ablation_removes_a_stain_shortcut(tmp_path, recipe):
    cohort, reversed_cohort = planted_cohort(300, stained(0.85)), planted_cohort(200, stained(0.15), seed=1)
    settings = {"ablate_patient": False, "members": 1}
    ablated = train(tmp_path, *cohort, settings, recipe, bias="site")
    with_ablation = auroc_of(predict(tmp_path, ablated, *reversed_cohort))
    plain = train(tmp_path, *cohort, settings | {"ablation": 0}, recipe, bias="site")
    without = auroc_of(predict(tmp_path, plain, *reversed_cohort))
    details = ablated.details["msi"]
    assert details.after.dependence["site"][1] < details.before.dependence["site"][1] / 2
    assert details.log["bias site"][-30:].mean() < details.before.log["bias site"][-30:].mean() / 2
    assert without < 0.6 < 0.75 < with_ablation
    if recipe == "E7":
        no_adversary = train(tmp_path, *cohort, settings | {"ablation": 1e-9}, bias="site").details["msi"]
        assert details.log["bias site"][-50:].mean() < no_adversary.log["bias site"][-50:].mean() / 2


def test_ablating_the_patient_keeps_a_real_signal(tmp_path, monkeypatch):
    def plant(bag, label, rng):
        bag[:, 0] += label
        bag[:, 1:] += 1.5 * rng.normal(size=bag.shape[1] - 1)

    met, real = [], Adversaries.loss

    def watched(adversaries, features, patients, *, fooling):
        met.extend(patients[adversaries.biases["patient"][patients] >= 0])
        return real(adversaries, features, patients, fooling=fooling)

    monkeypatch.setattr(Adversaries, "loss", watched)
    ablated = train(tmp_path, *planted_cohort(240, plant), {"ablation": 3})
    assert {patient % 3 for patient in met} == {1, 2}  # every third is positive
    assert auroc_of(predict(tmp_path, ablated, *planted_cohort(150, plant, seed=1))) > 0.9


def test_attention_finds_a_signal_in_one_tile_of_twenty(tmp_path):
    def plant(bag, label, rng):
        bag[:2, :3] += label * np.array([[5], [-5]])  # they cancel in any mean

    cohort, new = (planted_cohort(150, plant, seed, tiles=lambda *_: 40) for seed in (0, 1))
    results = {}
    for name, settings in {"E7": {"bag_tiles": 24, "batch_tiles": 1024}, "xdeep": {"members": 1}, "image": {}}.items():
        results[name] = auroc_of(predict(tmp_path, train(tmp_path, *cohort, settings, name), *new))
    assert min(results["E7"], results["xdeep"]) > 0.9
    assert results["image"] < 0.8


def at_several_fields(folder, patients, seed, draw):
    """Feature files for each field. `draw(label, rng)` gives a patient's rows by field."""
    rng, table = np.random.default_rng(seed), planted_cohort(patients, lambda *_: None, seed)[1]
    for patient, status in table.to_numpy():
        for field, values in draw(status == "MSI-H", rng).items():
            tiles, prints = np.arange(len(values)), rng.integers(2**63, size=(len(values), 2), dtype="<u8")
            features = Features(
                Layout.unplaced(field, len(values)), values, tiles, prints, encoder="resnet18", stain="none"
            )
            write_feature_file(folder / f"{field}um" / f"{patient}.h5", features)
    return folder, table


def test_the_mix_of_magnifications_doesnt_show_a_regions_size(tmp_path):
    def draw(label, rng):
        area = rng.integers(6, 10) if label else rng.integers(1, 3)
        return {
            field: rng.normal(field / 300, size=(area * count, 12)) for field, count in ((150, 16), (300, 4), (600, 1))
        }

    training = train(tmp_path, *at_several_fields(tmp_path / "a", 120, 0, draw))
    new = at_several_fields(tmp_path / "b", 120, 1, draw)
    assert auroc_of(predict(tmp_path, training, *new)) == pytest.approx(0.5, abs=0.25)


def test_a_signal_at_one_magnification_is_found(tmp_path):
    def draw(label, rng):
        """Positives are high at 600 µm, and negatives as high at 150 µm. Without the fields the two look alike."""
        return {field: rng.normal(2 * np.eye(12)[0] * (label == (field == 600)), size=(6, 12)) for field in (150, 600)}

    cohort, new = at_several_fields(tmp_path / "a", 60, 0, draw), at_several_fields(tmp_path / "b", 60, 1, draw)
    training = train(tmp_path, *cohort)
    assert training.model.card.recipe.field_um == (150, 600)
    assert auroc_of(predict(tmp_path, training, *new)) > 0.95
    assert auroc_of(predict(tmp_path, train(tmp_path, *cohort, {"magnification": False}), *new)) < 0.7


def test_a_missing_label_has_no_gradient_and_doesnt_move_the_total():
    logits = torch.zeros(6, 3, requires_grad=True)
    labels = torch.tensor([[1, 0, 1, 0, 1, 0], [1, np.nan, np.nan, np.nan, 0, np.nan], [np.nan] * 6]).T
    losses = masked_loss(logits, labels, torch.ones(6, 3))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([np.log(2), np.log(2), 0])
    assert torch.equal(logits.grad != 0, ~labels.isnan())


def test_the_adversarial_loss_is_pearsons_r_squared():
    rng = np.random.default_rng(0)
    categories = rng.integers(2, size=50)
    predicted = rng.normal(size=(50, 1)) + categories[:, None]
    value = squared_correlation(torch.tensor(np.hstack([-predicted, predicted])).float(), torch.tensor(categories))
    assert value.item() == pytest.approx(np.corrcoef(predicted[:, 0], categories)[0, 1] ** 2, abs=1e-3)


def test_padding_and_order_change_no_bags_features():
    torch.manual_seed(0)
    recipe = XDeepRecipe(width=16, heads=2, field_um=(75, 300))
    judge, rng = Judge(recipe, new_network(recipe, 5, 0, 1).eval()), np.random.default_rng(0)
    rows, fields = rng.normal(size=(9, 5)).astype(np.float32), rng.choice([75, 300], 9)
    alone = judge.features([(rows[:3], fields[:3])])[0]
    padded, reordered, longer = judge.features([(rows[:3], fields[:3]), (rows[2::-1], fields[2::-1]), (rows, fields)])
    assert torch.allclose(alone, padded, atol=1e-5)
    assert torch.allclose(alone, reordered, atol=1e-5)
    assert not torch.allclose(alone, longer, atol=1e-2)


def test_the_paper_recipes_have_the_papers_sizes():
    with torch.device("meta"):
        network = new_network(XDeepRecipe(), 1024, 17, 5)
    assert [layer.out_features for layer in network.classifier[::3]] == [1041, 1024, 512, 5]
    assert [len(network.transformer.encoder), len(network.transformer.decoder)] == [2, 2]
    assert (network.transformer.encoder[0].self_attn.embed_dim, network.transformer.encoder[0].self_attn.num_heads) == (
        1024,
        8,
    )


def test_sampling_balances_classes_patients_bag_sizes_and_gaps():
    rng = np.random.default_rng(0)
    labels = np.column_stack([np.arange(60) < 10, np.arange(60) % 2]).astype(float)
    sizes = np.where(labels[:, 0], rng.integers(4, 500, 60), rng.integers(1, 3, 60) + labels[:, 1].astype(int))
    indices = [TileFeatures.of_rows(np.zeros((size, 1)), 256).index for size in sizes]
    clinical = np.where((labels[:, :1] == 0) & (rng.random((60, 1)) < 0.5), np.nan, 1).astype(np.float32)
    cohort = Cohort([None] * 60, ["a", "b"], labels, clinical, [0])
    batch = BagSampler(XDeepRecipe(batch_tiles=64_000), cohort, indices, np.arange(60), [0, 1]).draw(rng)
    table = pd.DataFrame(
        {"patient": batch.patients, "size": map(len, batch.tiles), "gap": np.isnan(batch.clinical[:, 0])}
    )
    table[["a", "b"]], table["weight"] = labels[batch.patients], batch.weights[:, 1]
    assert table.groupby(["size", "gap"])["a"].mean().eq(0.5).all()
    assert table.groupby("a")["patient"].value_counts().groupby("a").agg(lambda n: n.std() / n.mean()).max() < 0.15
    assert all(len(set(tiles)) == len(tiles) for tiles in batch.tiles)
    weighted = table.assign(b=table["b"] * table["weight"]).groupby("size")[["b", "weight"]].sum().loc[[2, 3]]
    assert table.groupby("size")["b"].mean()[3] > 0.7
    assert np.allclose(weighted["b"] / weighted["weight"], 0.5, atol=0.08)


def test_each_field_is_as_likely_to_be_drawn():
    fields = np.repeat([75.0, 600.0], [190, 10])
    index = TileIndex(np.arange(200)[:, None], fields, np.zeros(200), np.arange(200))
    rng = np.random.default_rng(0)
    assert np.mean([fields[index.shuffled(rng)[0]] == 600 for _ in range(1000)]) == pytest.approx(0.5, abs=0.05)


def test_bag_size_and_order_dont_change_the_expected_score(tmp_path):
    def sizes(label, rng):
        return rng.integers(20, 40) if label else rng.integers(1, 6)

    def plant(bag, label, rng):
        bag[:, 0] += label * 6 * (rng.random(len(bag)) < 0.1)

    *cohorts, new = (planted_cohort(240, lambda *_: None, seed, sizes) for seed in range(4))
    aurocs = [auroc_of(predict(tmp_path, train(tmp_path, *own, {"steps": 60}), *new)) for own in cohorts]
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.12)

    # A maximum over tiles rises with their number, whatever the network has learned.
    cohort = planted_cohort(300, plant, tiles=lambda *_: 32)
    model = train(tmp_path, *cohort, {"aggregation": "maximum", "steps": 30}, "image").model
    bags = planted_cohort(300, lambda *_: None, 1, lambda *_: 32)[0].values()

    def mean_evidence(size):
        return np.mean([model.evidence(TileFeatures.of_rows(bag[:size], 256), np.empty((1, 0))).value for bag in bags])

    assert abs(mean_evidence(32) - mean_evidence(2)) < 0.3 * np.ptp(model.scorers[0].size_effect.drift)
    train(tmp_path, *cohort, TINY)
    bag = next(iter(planted_cohort(1, plant, 2, lambda *_: 100)[0].values()))
    scores = predict(tmp_path, None, {"a": bag, "b": bag[::-1]}).predictions["msi_score"]
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)


def test_one_model_takes_any_subset_of_its_inputs(tmp_path):
    bags, table = feature_cohort(600, signal=1)
    table["age"] += 12 * (table["msi"] == "MSI-H")
    table["grade"] = np.where(table.index % 2, "low", "high")
    training = train(
        tmp_path,
        bags,
        table.assign(part=np.where(table.index < 400, "train", "test")),
        settings={"steps": 80},
        use=["age", "grade"],
        split="part",
    )
    aurocs = {name: auroc.value for name, auroc in training.with_less["msi"].inputs.items()}
    assert list(aurocs) == ["image, all variables", "image, age", "image", "all variables", "age"]
    assert (
        aurocs["image, all variables"] > max(aurocs["image"], aurocs["age"]) > min(aurocs["image"], aurocs["age"]) > 0.7
    )
    assert training.with_less["msi"].tiles[8].value > training.with_less["msi"].tiles[1].value

    bag = bags["0-599"]
    new = pd.DataFrame(
        {"patient": list("abcde"), "age": ["650", "", "90", "90", ""], "grade": ["medium", "", "low", "low", ""]}
    )
    result = predict(tmp_path, training, {"a": bag, "b": bag, "c": bag[:1]}, new, all_rows=True)
    scores = result.predictions.set_index("patient")
    assert scores["status"].tolist() == ["ok"] * 4 + ["no image or clinical variable"]
    assert scores.loc["a", "msi_score"] == scores.loc["b", "msi_score"]
    assert np.isfinite(scores.loc[list("abcd"), ["msi_score", "msi_low", "msi_high"]].to_numpy()).all()
    assert scores["msi_image_score"].isna().tolist() == [False] * 3 + [True] * 2
    assert all(text in " ".join(result.record.notes) for text in ("650", "medium"))
    assert len(predict(tmp_path, training, {"a": bag}, new).predictions) == 1


def test_patients_with_no_image_are_learned_from_only_when_asked(tmp_path):
    bags, table = feature_cohort(90)
    some = dict(list(bags.items())[:60])
    assert len(train(tmp_path, some, table, TINY, use="age", folds=2).predictions) == 60
    training = train(tmp_path, some, table, TINY | {"members": 2}, "xdeep", use="age", folds=2, all_rows=True)
    assert training.predictions["msi_score"].notna().sum() == 90
    assert training.model.card.targets["msi"].positives == 30


def test_sparse_tasks_and_the_composite_one(tmp_path):
    bags, table = feature_cohort(90)
    table["kras"] = np.resize(["MUT", "WT", "", "WT", ""], 90)
    table["braf"] = np.resize(["", "WT", "MUT", "", "WT"], 90)
    table["lynch"] = ["yes", "no", "no"] * 4 + ["no"] * 2 + [""] * 76
    training = train(tmp_path, bags, table, TINY, "E9", target=(), folds=3)
    assert list(training.model.predictors) == ["msi", "braf", "kras", "kras_or_braf"]
    assert training.predictions["kras_or_braf_label"][:5].tolist() == [1, 0, 1, pd.NA, pd.NA]
    assert "lynch" in " ".join(training.record.notes)
    sparse = train(tmp_path, bags, table, TINY, "E9", target=["braf", "lynch", "msi"], folds=0)
    assert np.isfinite(predict(tmp_path, sparse, bags).predictions.filter(regex="score|low|high").to_numpy()).all()
    with pytest.raises(InputError, match="Learning lynch needs"):
        train(tmp_path, bags, table.assign(lynch=["yes"] * 2 + ["no"] * 88), TINY, target=["msi", "lynch"], folds=3)
    with pytest.raises(InputError, match="both a target and an input"):
        train(tmp_path, bags, table, TINY, target="kras_or_braf", use="braf")


def test_a_rare_task_or_one_from_a_single_site_still_gets_a_threshold(tmp_path):
    bags, table = feature_cohort(120, signal=3)
    table["braf"] = np.where(table.index % 15 == 0, "MUT", "WT")
    for seed in range(3):
        model = train(tmp_path, bags, table, TINY, target=["msi", "braf"], seed=seed).model
        assert model.predictors["braf"].image.threshold > 0
    table["braf"] = table["msi"].where(table["site"] == "hospital 0", "")
    model = train(tmp_path, bags, table, TINY, "xdeep", target=["msi", "braf"], group="site").model
    assert model.predictors["braf"].image.threshold > 0


def test_a_bias_that_coincides_with_the_label_is_refused(tmp_path):
    bags, table = feature_cohort(60)
    with pytest.raises(InputError, match="No value of 'site' has both classes"):
        train(tmp_path, bags, table.assign(site=table["msi"] + " hospital"), bias="site")


def test_the_network_is_sized_to_the_cohort():
    widths = [XDeepRecipe(width=0).sized_for(patients, 1000).width for patients in (30, 200, 5000)]
    assert widths == [32, 64, 128]
    assert [XDeepRecipe(members=0).sized_for(patients, 1000).members for patients in (30, 570, 5000)] == [5, 3, 2]
    assert XDeepRecipe(width=0, dropout=0.5).sized_for(200, 1000).dropout == 0.5
    assert XDeepRecipe(epochs=3, batch_tiles=512).sized_for(1788, 523_624).steps == 3068


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("recipe", "settings"), [("E7", TINY | {"dropout": 0.2}), ("idars", {"iterations": 10, "members": 1})]
)
def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(tmp_path, monkeypatch, recipe, settings):
    bags, table = feature_cohort(60, tiles=lambda *_: 70)

    def run(name):
        return histomsi.train(
            bags, tmp_path / name, clinical=table, target="msi", recipe=recipe, settings=settings, folds=0
        )

    whole, steps, seeded = run("whole"), [], torch.manual_seed

    def count(seed):
        steps.append(seed)
        if len(steps) == 8:
            raise Killed
        seeded(seed)

    monkeypatch.setattr(checkpoints, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(torch, "manual_seed", count)
    with pytest.raises(Killed):
        run("broken")
    resumed = run("broken")
    assert len(steps) == 8 + 1 + 4
    pd.testing.assert_frame_equal(resumed.details["msi"].log, whole.details["msi"].log)
    assert resumed.model.id == whole.model.id
    assert not list((tmp_path / "broken").glob(".*"))
