import io
import json
import resource
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx
from PIL import Image
from werkzeug.test import Client

from jflaxit.errors import ConfigError
from jflaxit.logdir import RunFolder
from jflaxit.model import Model
from jflaxit.monitor import Loger, Watcher

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 6, 6, 3), np.uint8)


@pytest.fixture
def board(tmp_path, monkeypatch):
    """TensorBoard's own reader and the routes that its page calls, on `tmp_path`."""
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin
    from tensorboard.plugins.histogram.histograms_plugin import HistogramsPlugin
    from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
    from tensorboard.plugins.image.images_plugin import ImagesPlugin
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
    from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin
    from tensorboard.plugins.text.text_plugin import TextPlugin

    # TensorBoard's switch for not importing TensorFlow, which takes seconds.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", SimpleNamespace())
    monkeypatch.setattr("tensorboard.compat.notf", SimpleNamespace(), raising=False)

    def start():
        reader = plugin_event_multiplexer.EventMultiplexer(size_guidance={"tensors": 0})
        provider, plugins = data_provider.MultiplexerDataProvider(reader, str(tmp_path)), {}
        context = base_plugin.TBContext(
            data_provider=provider, logdir=str(tmp_path), plugin_name_to_instance=plugins
        )
        kinds = (
            CustomScalarsPlugin,
            HistogramsPlugin,
            HParamsPlugin,
            ImagesPlugin,
            ProjectorPlugin,
            ScalarsPlugin,
            TextPlugin,
        )
        plugins.update({kind.plugin_name: kind(context) for kind in kinds})

        def get(route, **query):
            reader.AddRunsFromDirectory(str(tmp_path)).Reload()
            assert list(reader.Runs()) == ["."]
            plugin, _, path = route.partition("/")
            response = Client(plugins[plugin].get_plugin_apps()[f"/{path}"]).get(
                query_string={"run": ".", **query}
            )
            assert response.status_code == 200, response.text
            return response.json if response.is_json else response.data

        return get

    return start


def curve(get, tag):
    return [(step, value) for _, step, value in get("scalars/scalars", tag=tag)]


def charts(get):
    """The curves that each chart of the Custom Scalars page shows."""
    return {
        chart["title"]: [
            tag
            for regex in chart["multiline"]["tag"]
            for tag in get("custom_scalars/scalars", tag=regex)["tag_to_events"]
        ]
        for category in get("custom_scalars/layout")["category"]
        for chart in category["chart"]
    }


def test_tensorboard_reads_the_logged_values(tmp_path, board):
    watcher, values = Watcher(tmp_path), np.random.default_rng(0).normal(size=300).astype(np.float32)
    watcher.scalar_series("Train", np.arange(300), {"CEP": values, "n": np.arange(300) % 2 == 0})
    watcher.close()
    watcher.scalars({"CEP": np.array([0.0])}, 2**40)
    get = board()
    assert curve(get, "Train/CEP") == [*enumerate(values.tolist()), (2**40, 0.0)]
    assert curve(get, "Train/n")[:2] == [(0, 1.0), (1, 0.0)]
    assert len(list(tmp_path.glob("*tfevents*"))) == 1


@pytest.mark.extended
def test_tensorboards_own_loader_accepts_every_checksum(tmp_path):
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    watcher = Watcher(tmp_path)
    watcher.scalar_series("Train", range(200), {"a": np.ones(200)})
    watcher.image(IMAGES, 1)
    reader, records = pywrap_tensorflow.PyRecordReader_New(str(next(tmp_path.glob("*tfevents*")))), 0
    with pytest.raises(errors.OutOfRangeError):
        while True:
            reader.GetNext()
            records += 1
    assert records == 2 + 200 + 1 + 1


def test_a_metrics_curves_share_a_chart_also_when_it_comes_late(tmp_path, board):
    watcher = Watcher(tmp_path)
    watcher.scalars({"loss": 1, "loss (x2)": 2}, 1, "Train_D")
    watcher.scalars({"loss": 1}, 1, "Valid")
    position = watcher.position()
    watcher = Watcher(tmp_path)
    watcher.rewind(position)
    watcher.scalars({"loss (x2)": 1, "ACC": 1}, 2, "Valid")
    assert charts(board()) == {
        "loss": ["Train_D/loss", "Valid/loss"],
        "loss (x2)": ["Train_D/loss (x2)", "Valid/loss (x2)"],
        "Valid/ACC": ["Valid/ACC"],
    }


def test_resuming_from_step_100_of_150_leaves_one_point_per_step(tmp_path, board):
    def log(watcher, first, last, value):
        watcher.scalar_series("Train", range(first, last + 1), {"a": np.full(last + 1 - first, value)})
        watcher.scalars({"a": value}, last, "Valid")
        watcher.image(IMAGES, last, "fake")
        watcher.embedding(np.eye(3), global_step=last)

    watcher, left_open = Watcher(tmp_path), board()
    log(watcher, 1, 100, 1)
    position = json.loads(json.dumps(watcher.position()))
    log(watcher, 101, 150, 2)
    watcher.scalars({"lost": 1}, 150)
    assert len(curve(left_open, "Train/a")) == 150
    with open(next(tmp_path.glob("*tfevents*")), "ab") as file:
        file.write(b"\x40\0\0")

    watcher = Watcher(tmp_path)
    watcher.rewind(position)
    log(watcher, 101, 120, 3)
    fresh = board()
    for get in (fresh, left_open):
        assert curve(get, "Train/a") == [(step, 1 if step <= 100 else 3) for step in range(1, 121)]
        assert curve(get, "Valid/a") == [(100, 1), (120, 3)]
    assert list(charts(fresh)) == ["a"]
    assert sorted(path.stem for path in tmp_path.glob("plots/fake/*")) == ["00000100", "00000120"]
    names = [entry["tensorName"] for entry in fresh("projector/info")["embeddings"]]
    assert names == sorted(names) == ["embedding (latest, step 120)", "embedding (step 100)"]


def test_a_watcher_touches_nothing_until_it_writes_and_starts_anew_after_an_overwrite(tmp_path, board):
    watcher = Watcher(tmp_path)
    watcher.rewind(watcher.position())
    assert watcher.save_in_gif() is None and not list(tmp_path.iterdir())
    watcher.scalars({"a": 1, "b": 1}, 9)
    RunFolder(tmp_path).clear()
    watcher.scalars({"a": 2}, 1)
    get = board()
    assert curve(get, "Train/a") == [(1, 2)] and charts(get) == {"Train/a": ["Train/a"]}


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_an_error_that_names_the_file_and_spoils_no_log(tmp_path, board):
    watcher, loger, many = Watcher(tmp_path), Loger(tmp_path), {"a": np.ones(5000)}
    watcher.scalars({"a": 1}, 0)
    with pytest.raises(OSError, match="tfevents"), files_limited_to(4096):
        watcher.scalar_series("Train", range(1, 5001), many)
    with pytest.raises(OSError, match=r"Train\.csv"), files_limited_to(4096):
        loger.write_rows("Train", range(1, 5001), 1, many)
    watcher.scalars({"a": 2}, 1)
    loger.write(1, 1, {"a": 2}, "Train")
    assert curve(board(), "Train/a") == [(0, 1), (1, 2)]
    assert (tmp_path / "Train.csv").read_text() == "step,current_epoch,a\n1,1,2\n"


def test_a_grid_reaches_tensorboard_and_its_png_file(tmp_path, board):
    Watcher(tmp_path).image(IMAGES / 127.5 - 1, 7, "../Train/fake", grid_size=(2, 3))
    get = board()
    (entry,) = get("images/images", tag="../Train/fake")
    shown = get("images/individualImage", blob_key=entry["query"].partition("=")[2])
    assert shown == (tmp_path / "plots/%2E%2E/Train/fake/00000007.png").read_bytes()
    picture = np.asarray(Image.open(io.BytesIO(shown)))
    assert picture.shape == (14, 22, 3)
    np.testing.assert_array_equal(picture[8:, 8:14], IMAGES[4])


def test_the_gif_survives_a_resume_and_a_long_run_is_thinned(tmp_path):
    def shades():
        with Image.open(watcher.save_in_gif()) as gif:
            return [gif.seek(i) or gif.convert("L").getpixel((0, 0)) for i in range(gif.n_frames)]

    def add(values):
        for value in values:
            watcher.set_training_progress_images(np.full((1, 4, 4, 1), value, np.uint8))

    watcher = Watcher(tmp_path)
    add([0, 1])
    position = watcher.position()
    add([99])
    watcher = Watcher(tmp_path)
    watcher.rewind(position)
    add([2])
    assert shades() == [0, 1, 2]
    add(range(3, 130))
    assert len(thinned := shades()) == 120 and (thinned[0], thinned[-1]) == (0, 129)


def test_the_projector_gets_each_point_with_its_own_label_and_image(tmp_path, board):
    points, tag = np.random.default_rng(0).normal(size=(5, 2, 2)), 'a "b"/é (x)'
    Watcher(tmp_path).embedding(points, IMAGES, ["a\tb", "", "two\nlines", 3, "é"], 4, tag)
    get, name = board(), f"{tag} (latest, step 4)"
    np.testing.assert_allclose(
        np.frombuffer(get("projector/tensor", name=name), "f"), points.ravel(), rtol=1e-5
    )
    lines = get("projector/metadata", name=name).decode().splitlines()
    assert [line.split("\t")[0] for line in lines] == ["label", "a b", "", "two lines", "3", "é"]
    sprite = np.asarray(Image.open(io.BytesIO(get("projector/sprite_image", name=name))))
    assert sprite.shape == (18, 18, 3)
    np.testing.assert_array_equal(sprite[6:12, 6:12], IMAGES[4])


def test_histograms_match_numpys_and_the_structure_is_text(tmp_path, board):
    model, watcher = Model(nnx.Linear(200, 100, rngs=nnx.Rngs(0)), verbose=False), Watcher(tmp_path)
    model.module.bias[0] = np.nan
    watcher.model_params(model, 3)
    watcher.graph(model)
    get = board()
    ((_, step, buckets),) = get("histograms/histograms", tag="net/kernel")
    counts, edges = np.histogram(np.float64(model.module.kernel[...]), 64)
    np.testing.assert_allclose(buckets, np.stack([edges[:-1], edges[1:], counts], 1), atol=1e-6)
    assert step == 3 and get("histograms/histograms", tag="net/bias")[0][2] == [[0, 0, 99]]
    assert model.structure() in get("text/text", tag="Structure/net")[0]["text"]


@pytest.mark.parametrize(
    "text",
    ["# *a* [b](c) ![d](e) &amp;", "<img src=x>\n\n</pre><b>", "```\nx\n```\n[a]: b", "a\r<b>c</b>", "é_中_"],
)
def test_text_is_shown_as_written(tmp_path, board, text):
    Watcher(tmp_path).text("note", text, 1)
    page = ElementTree.fromstring(board()("text/text", tag="note")[0]["text"])
    assert {element.tag for element in page.iter()} <= {"table", "tbody", "tr", "td", "pre", "code"}
    assert "".join(page.itertext()).strip() == text.replace("\r", "\n")


def test_hparams_and_results_are_a_row_of_the_same_run(tmp_path, board):
    watcher = Watcher(tmp_path)
    watcher.scalars({"ACC": 0.5}, 4, "Valid")
    config = {"opt": {"lr": np.float32(0.25), "betas": (0.5, 0.9)}, "ema": False, "clip": float("inf")}
    watcher.hparams(config)
    watcher.hparams(config, {"Valid/ACC": 0.5, "minutes": 2})
    get = board()
    request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
    (row,) = get("hparams/session_groups", request=json.dumps(request))["sessionGroups"]
    assert row["hparams"] == {"opt/lr": 0.25, "opt/betas": "(0.5, 0.9)", "ema": False, "clip": "inf"}
    assert {m["name"]["tag"]: m["value"] for m in row["metricValues"]} == {
        "Valid/ACC": 0.5,
        "hparams/minutes": 2,
    }
    assert curve(get, "Valid/ACC") == [(4, 0.5)]


def test_names_that_a_picture_cannot_spell_are_also_given_as_text(tmp_path, board):
    watcher = Watcher(tmp_path)
    watcher.confusion_matrix(np.eye(2), ["猫", "犬"], 1)
    watcher.mistakes(IMAGES[:1], ["猫"], ["犬"], [0.9], 1)
    watcher.mistakes(IMAGES[:0], [], [], [], 2)
    get = board()
    assert sorted(get("images/tags")["."]) == ["Valid/confusion", "Valid/mistakes"]
    assert "0 猫\n1 犬" in get("text/text", tag="Valid/confusion_names")[0]["text"]
    assert "猫 -&gt; 犬" in get("text/text", tag="Valid/mistakes_names")[0]["text"]


@pytest.mark.parametrize(
    "method, arguments, message",
    [
        ("scalars", ({"a": np.zeros(3)}, 1), r"Train/a has shape \(3,\)"),
        ("scalars", ({"a": "high"}, 1), "Train/a is 'high'"),
        ("image", (np.zeros((2, 3, 8, 8)), 1), "channels-first"),
        ("image", (np.zeros((2, 8)), 1), r"\(N, H, W, C\)"),
        ("image", (IMAGES, 1, "x", 4), "grid_size"),
        ("embedding", (np.eye(3), IMAGES), "5 entries for 3 points"),
        ("confusion_matrix", (np.eye(3), ["a"], 1), "square"),
        ("mistakes", (IMAGES, ["a"], ["b"], [1], 1), "equally long"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, method, arguments, message):
    with pytest.raises(ConfigError, match=message):
        getattr(Watcher(tmp_path), method)(*arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.extended
def test_logging_does_not_import_pytorch_nor_keep_it_from_being_imported(tmp_path):
    code = f"""
import importlib.util, sys
from jflaxit.monitor import Watcher
Watcher({str(tmp_path)!r}).text("a", "b")
assert "tensorboardX" in sys.modules and "torch" not in sys.modules and importlib.util.find_spec("torch")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
