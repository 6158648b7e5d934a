import itertools
import pickle
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfquant
from tests.models import normal, small_cnn
from tfquant import TfquantError, TfquantWarning
from tfquant.data import batches, read_data

IMAGE = keras.Input((8, 8, 1), name="image")
PAIR = [keras.Input((3,), name="z"), keras.Input((2,), name="a")]
X, Y = np.rint(abs(normal(70, 8, 8, 1)) * 50), np.arange(70)
Z, A = normal(70, 3), normal(70, 2)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index * 32 :][:32], Y[index * 32 :][:32]


def representative_dataset():
    for sample in X:
        yield [sample[None]]


def collect(data, inputs=IMAGE, **options):
    return [
        np.concatenate(arrays) for arrays in zip(*(b.inputs for b in batches(data, inputs, **options)), strict=True)
    ]


KINDS = {
    "array": lambda: X,
    "float64": lambda: X.astype("float64"),
    "uint8": lambda: X.astype("uint8"),
    "no channel axis": lambda: X[..., 0],
    "tensor": lambda: tf.constant(X),
    "with labels": lambda: (X, Y),
    "list of one": lambda: [X],
    "dict": lambda: {"image": X},
    "list of samples": lambda: list(X),
    "nested lists": X.tolist,
    "ragged batches": lambda: np.array_split(X, 3),
    "dataset": lambda: tf.data.Dataset.from_tensor_slices(X).batch(32),
    "dataset with labels": lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(32),
    "unbatched dataset": lambda: tf.data.Dataset.from_tensor_slices((X[..., 0], Y)),
    "PyDataset": Batches,
    "generator": lambda: ((x, y) for x, y in zip(X, Y, strict=True)),
    "representative dataset": lambda: representative_dataset,
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_gives_the_same_batches(kind):
    stream = list(batches(KINDS[kind](), IMAGE))
    assert [batch.inputs[0].shape for batch in stream] == [(64, 8, 8, 1), (6, 8, 8, 1)]
    np.testing.assert_array_equal(np.concatenate([batch.inputs[0] for batch in stream]), X, strict=True)
    if stream[0].labels is not None:
        np.testing.assert_array_equal(np.concatenate([batch.labels for batch in stream]), Y)


@pytest.mark.parametrize(
    "data",
    [
        [Z, A],
        (Z, A),
        ([Z, A], Y),
        {"a": A, "z": Z},
        tf.data.Dataset.from_tensor_slices(({"a": A, "z": Z}, Y)).batch(9),
        tf.data.Dataset.from_tensor_slices(((Z, A), Y)).batch(9),
        lambda: ([z[None], a[None]] for z, a in zip(Z, A, strict=True)),
    ],
)
def test_several_inputs_reach_the_right_place(data):
    for actual, expected in zip(collect(data, PAIR), (Z, A), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("ignore:(?s).*looks unlike the training data")
def test_a_one_shot_generator_gives_the_same_model_as_an_array():
    model = small_cnn()
    np.testing.assert_array_equal(tfquant.quantize(model, iter(X), "w4a8")(X), tfquant.quantize(model, X, "w4a8")(X))


@pytest.mark.filterwarnings("ignore:(?s).*looks unlike the training data")
def test_a_single_sample_calibrates():
    model = small_cnn()
    np.testing.assert_allclose(tfquant.quantize(model, X[0, ..., 0])(X[:1]), model(X[:1]), atol=0.2)


def test_samples_may_differ_in_size_and_steps_ends_endless_data():
    sequences = [normal(2, length, 3) for length in (4, 4, 6)]
    assert [batch.inputs[0].shape for batch in batches(sequences, keras.Input((None, 3)))] == [(4, 4, 3), (2, 6, 3)]
    assert len(collect(tf.data.Dataset.from_tensors(X[:5]).repeat(), steps=3)[0]) == 15


@pytest.mark.parametrize(
    ("data", "inputs", "message"),
    [
        (X[:0], IMAGE, "empty"),
        ([], IMAGE, "empty"),
        (iter(()), IMAGE, "empty"),
        (np.where(X > 60, np.nan, X), IMAGE, "'image' holds NaN"),
        ([Z, A * np.inf], PAIR, "'a' holds NaN or infinity"),
        (X.astype("float64") * 1e300, IMAGE, "infinity"),
        (X[:, :5], IMAGE, r"'image' takes shape \(None, 8, 8, 1\), but the data has \(70, 5, 8, 1\)"),
        ({"imgae": X}, IMAGE, "nothing for the input 'image'"),
        (Z, PAIR, r"inputs \['z', 'a'\], but the data has 1"),
        ([Z, A[:5]], PAIR, "different numbers of samples"),
        ([Z, A], {"z": PAIR[0], "a": PAIR[1]}, "by name"),
        (X.astype(str), IMAGE, "takes numbers"),
        (3.5, IMAGE, "Cannot read data from a float"),
        (tf.data.Dataset.from_tensors(X).repeat(), IMAGE, "never ends.*steps"),
        (itertools.repeat(X), IMAGE, "not ended after 100,000 samples.*steps"),
    ],
)
def test_bad_data_names_the_cause(data, inputs, message):
    with pytest.raises(TfquantError, match=message):
        sum(1 for _ in batches(data, inputs))


def test_array_files(tmp_path):
    with (tmp_path / "mes données.NPY").open("wb") as file:
        np.save(file, X)
    np.savez(tmp_path / "labelled.npz", x=X, y=Y)
    np.savez(tmp_path / "pair.npz", a=A, z=Z)
    np.savez(tmp_path / "unclear.npz", train=X, test=X[:3])
    np.testing.assert_array_equal(collect(tmp_path / "mes données.NPY")[0], X)
    np.testing.assert_array_equal(next(batches(tmp_path / "labelled.npz", IMAGE)).labels, Y[:64])
    np.testing.assert_array_equal(collect(tmp_path / "pair.npz", PAIR)[1], A)
    chosen = read_data(tmp_path / "unclear.npz", IMAGE, key="test", scale=0.5, mean=[1], std=[4])
    np.testing.assert_allclose(collect(chosen)[0], (X[:3] * 0.5 - 1) / 4)
    with pytest.raises(TfquantError, match=r"holds \['train', 'test'\].*--key"):
        collect(tmp_path / "unclear.npz")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_bad_files_are_refused_and_pickles_never_run(tmp_path):
    payload = np.array([Touch(tmp_path / "ran")], object)
    np.save(tmp_path / "objects.npy", payload)
    np.savez(tmp_path / "objects.npz", x=payload)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(payload))
    np.save(tmp_path / "cut.npy", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:500])
    (tmp_path / "empty.npz").touch()
    for name in ("objects.npy", "objects.npz", "pickle.npy", "cut.npy", "empty.npz", "absent.npy"):
        with pytest.raises(TfquantError, match=name):
            collect(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_image_folders_take_mixed_modes_and_stray_files(tmp_path):
    (tmp_path / "cats").mkdir()
    grey = Image.new("L", (20, 12), 100)
    for name, image in {
        "a.PNG": grey,
        "b.bmp": grey.convert("RGB"),
        "cats/c.png": grey.convert("RGBA"),
        "cats/d.gif": grey.convert("P"),
        "e.png": Image.fromarray(np.full((5, 5), 100 * 257, np.uint16)),
        "f.jpeg": grey.convert("CMYK"),
    }.items():
        image.save(tmp_path / name)
    for name in ("notes.txt", ".DS_Store", "._a.png", "broken.jpg"):
        (tmp_path / name).write_text("stray")

    for channels in (1, 3):
        inputs = keras.Input((6, 4, channels))
        with pytest.warns(TfquantWarning, match="Skipped .*broken.jpg"):
            (images,) = collect(read_data(tmp_path, inputs, scale=0.01, mean=[0.5], std=[2]), inputs)
        np.testing.assert_allclose(images, np.full((6, 6, 4, channels), 0.25), atol=0.006)
    (tmp_path / "nothing").mkdir()
    with pytest.raises(TfquantError, match="no images"):
        collect(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 255), ("uint16", 255), ("uint16", 4095)]
)
def test_deep_images_are_scaled_alike_and_keep_their_detail(tmp_path, dtype, white):
    bright = (np.linspace(0, 1, 24).reshape(6, 4) * white).astype(dtype)
    dark = (bright / 100).astype(dtype)
    for name, pixels in {"a.tiff": bright, "b.tiff": dark}.items():
        Image.fromarray(pixels).save(tmp_path / name)
    with pytest.warns(TfquantWarning, match=f"so {white} is taken as white"):
        (images,) = collect(tmp_path, keras.Input((6, 4, 3)))
    np.testing.assert_allclose(images, np.stack([[bright, dark]] * 3, -1) / white * 255, rtol=1e-6)


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    for folder in "elsewhere", "set/dogs":
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (8, 8), len(folder)).save(tmp_path / folder / "a.png")
    (tmp_path / "set/cats").symlink_to("../elsewhere")
    (tmp_path / "set/dogs/all").symlink_to("..")
    assert collect(tmp_path / "set")[0].mean((1, 2, 3)).tolist() == [len("elsewhere"), len("set/dogs")]


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 0.5), ("uint8", 256), ("uint8", -1), ("int32", 2**31), ("bool", 2)]
)
def test_an_integer_input_refuses_what_it_cannot_hold(dtype, value):
    ids = keras.Input((2,), dtype=dtype, name="ids")
    assert collect(np.float64([[0, 1]]), ids)[0].tolist() == [[0, 1]]
    with pytest.raises(TfquantError, match=f"'ids' is {dtype}, which cannot hold"):
        collect(np.array([[0, value]]), ids)


@pytest.mark.parametrize("name", ["rows.npy", "columns.npy", "plain.npz", "packed.npz"])
def test_large_array_files_are_scaled_in_chunks(name, tmp_path):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (150_000, 8, 8), "uint8"), np.arange(150_000)
    np.save(tmp_path / "rows.npy", pixels)
    np.save(tmp_path / "columns.npy", np.asfortranarray(pixels))
    np.savez(tmp_path / "plain.npz", x=pixels, y=labels)
    np.savez_compressed(tmp_path / "packed.npz", x=pixels, y=labels)
    tracemalloc.start()
    for index, batch in enumerate(batches(read_data(tmp_path / name, IMAGE, scale=0.5), IMAGE, batch_size=5000)):
        rows = slice(5000 * index, 5000 * (index + 1))
        np.testing.assert_array_equal(batch.inputs[0][..., 0], pixels[rows] / 2)
        assert name.endswith("npy") or np.array_equal(batch.labels, labels[rows])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert index == 29 and peak < 4 * pixels.size  # The whole file in float32.
