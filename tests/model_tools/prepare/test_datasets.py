"""What `prepare` reads from a `tf.data` pipeline. support/workers/feeding.py runs it on workers."""

import pytest
import tensorflow as tf

from tf_syncnorm.model_tools.shared import private_datasets

pytestmark = [pytest.mark.once, pytest.mark.private]
Dataset = tf.data.Dataset


@pytest.fixture(autouse=True)
def no_global_seed():
    with private_datasets.seeded(None):
        yield


@pytest.mark.parametrize(
    "shuffled",
    [
        lambda seed: Dataset.range(4).shuffle(4, seed).batch(2),
        lambda seed: Dataset.sample_from_datasets([Dataset.range(2)] * 2, seed=seed),
        lambda seed: Dataset.range(2).interleave(lambda i: Dataset.range(i).shuffle(4, seed)),
    ],
    ids=["shuffle", "sample", "nested"],
)
def test_a_shuffle_with_no_seed_is_found(shuffled):
    assert private_datasets.seeds(shuffled(None)) == [private_datasets.UNSEEDED]
    assert len(seeds := private_datasets.seeds(shuffled(0))) == 1 and seeds != [
        private_datasets.UNSEEDED
    ]


@pytest.mark.parametrize("deterministic", [None, False])
def test_stages_that_may_race_are_found(deterministic):
    def mapped(count):
        return Dataset.range(count).map(abs, 2, deterministic)

    options, numbers = tf.data.Options(), Dataset.range(2)
    options.deterministic = deterministic is None
    interleaved = numbers.interleave(Dataset.range, 2, 1, 2, deterministic)
    for each in mapped(2), numbers.flat_map(mapped), interleaved, numbers.with_options(options):
        assert private_datasets.races(each.batch(2)) == (deterministic is False)


def test_the_repeatable_part_ends_before_random_numbers_and_keeps_a_generator():
    generated = Dataset.from_generator(lambda: [1.0], output_signature=tf.TensorSpec([]))
    plain = generated.map(abs)
    noisy = plain.map(lambda x: x + tf.random.normal([])).batch(2)
    assert (
        private_datasets.repeatable_parts(noisy)
        == private_datasets.repeatable_parts(plain)
        == [plain]
    )


def test_random_seeds_for_an_augmentation_make_no_order():
    ordered = Dataset.range(4).shuffle(4, seed=1)
    noisy = Dataset.zip((ordered, Dataset.random())).map(lambda x, seed: x + seed % 2).batch(2)
    assert private_datasets.seeds(noisy) == private_datasets.seeds(ordered)
    assert private_datasets.repeatable_parts(noisy) == [ordered]
    assert private_datasets.UNSEEDED in private_datasets.seeds(
        Dataset.sample_from_datasets([ordered, ordered])
    )


@pytest.mark.parametrize("reader", [tf.data.TFRecordDataset, tf.data.TextLineDataset])
def test_a_reader_and_the_names_of_its_files_are_found(reader):
    names = Dataset.from_tensor_slices(["a", "b"])
    for each in reader(["a", "b"]), names.shuffle(2).interleave(reader):
        assert private_datasets.has_reader(each.batch(2))
        assert [list(own.as_numpy_iterator()) for own in private_datasets.sources(each)] == [
            [b"a", b"b"]
        ]
    assert not private_datasets.has_reader(names.map(tf.io.read_file))


def test_a_distributed_dataset_leads_back_to_what_it_splits(mirrored):
    strategy, whole = mirrored(2), Dataset.range(4).batch(2)
    assert private_datasets.undistributed(strategy.experimental_distribute_dataset(whole)) is whole
    assert not private_datasets.undistributed(
        strategy.distribute_datasets_from_function(lambda _: whole)
    )


def test_a_pipeline_is_seeded_and_the_users_seeds_go_on():
    tf.random.set_seed(1)
    wanted = [tf.compat.v1.get_seed(None) for _ in range(2)]
    tf.random.set_seed(1)
    first = tf.compat.v1.get_seed(None)
    with private_datasets.seeded(7):
        assert private_datasets.seeds(Dataset.range(2).shuffle(2))[0][0] == 7
    assert [first, tf.compat.v1.get_seed(None)] == wanted and private_datasets.global_seed() == 1
