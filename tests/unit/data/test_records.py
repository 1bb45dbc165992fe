"""RecordIO and .lst files, written by MXNet itself."""

import gc
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from gluondist.data import DataError, load

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # MXNet's own


@pytest.fixture
def mx():
    import mxnet

    return mxnet


@pytest.fixture
def record(mx, tmp_path):
    def record(name, *labelled):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        writer = mx.recordio.MXIndexedRecordIO(str(path.with_suffix(".idx")), str(path), "w")
        for key, (label, picture) in enumerate(labelled):
            writer.write_idx(key, mx.recordio.pack((0, label, key, 0), picture))
        writer.close()
        return path

    return record


def test_what_im2rec_writes(mx, tmp_path, write, png, seen, monkeypatch):
    pytest.importorskip("cv2", reason="im2rec needs OpenCV")

    def im2rec(*flags):
        monkeypatch.setattr(sys, "argv", ["im2rec", f"{tmp_path}/pets", f"{tmp_path}/in", *flags])
        runpy.run_path(str(Path(mx.__file__).parent / "tools/im2rec.py"), run_name="__main__")
        gc.collect()  # im2rec leaves closing its last file to the end of the process

    monkeypatch.setattr(sys, "path", sys.path.copy())
    write(tmp_path / "in", {f"{'ab'[i % 2]}/{i} é.png": png(i * 10) for i in range(12)})
    im2rec("--list", "--recursive", "--train-ratio", "0.75")
    im2rec("--encoding", ".png", "--quality", "3")
    train, validation = seen(load(f"{tmp_path}/*.lst"))
    assert (len(train), len(validation)) == (9, 3)
    assert train | validation == {i * 10: str(i % 2) for i in range(12)}
    for source in ("*.rec", "pets*", ""):
        assert seen(load(f"{tmp_path}/{source}")) == (train, validation)


def test_shards_in_folders(record, tmp_path, png, seen):
    record("train/0.rec", (7, png(0)))
    record("train/1.rec", ([3], png(1)))
    record("val/0.rec", (7, png(2)))
    assert seen(load(f"{tmp_path}/*/*.rec")) == ({0: "7", 1: "3"}, {2: "7"})


def test_a_picture_that_holds_the_magic_number(record):
    pixels = bytes.fromhex("0a23d7ce 01020304 0a23d7ce 0a23d7ce")
    picture = b"P5  4 4 255\n" + pixels
    path = record("a.rec", (0, picture), (0, picture), (1, picture))
    data = load(str(path), 4)
    assert data.name == "a.rec"
    assert data.train.take(np.arange(2))[:, 0].tobytes() == pixels * 2


def test_faulty_files_are_named(record, png):
    path = record("a.rec", (0, png(0)), (1, png(0)))
    whole = path.read_bytes()
    half = len(whole) // 2
    for content, message in [
        (whole[:-20], f"a.rec, the record at byte {half}: the file is truncated"),
        (whole[: half + 3], "the file is truncated"),
        (whole[:half], "a.rec is truncated: a.idx lists"),
        (b"<html>" * 9, "byte 0: the file is damaged, or not RecordIO"),
        (b"", "a.rec is empty"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            load(str(path))


@pytest.mark.parametrize(
    ("label", "message"), [([1, 2], "it has 2 labels"), (0.5, "the label 0.5 is not")]
)
def test_faulty_labels_are_named(record, png, label, message):
    with pytest.raises(DataError, match=f"a.rec, the record at byte 0: {message}"):
        load(str(record("a.rec", (label, png(0)))))


def test_an_unreadable_picture_is_named(record, png):
    data = load(str(record("a.rec", (0, b"not a picture"), (1, png(0)), (1, png(1)))))
    with pytest.raises(DataError, match=r"a\.rec, the record at byte 0: it is damaged"):
        data.train.take(np.array([0]))
