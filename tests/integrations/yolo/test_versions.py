"""Versions, traces and purges of datasets, with no training."""

import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from lightning_unlearn import UnlearnError, UnlearnWarning
from lightning_unlearn.integrations.yolo import YOLOProject
from lightning_unlearn.integrations.yolo._datasets.appearances import appearances
from tests.integrations.yolo.making import contents, dataset, digest, holders, ndjson, photo, write

FIRST = "d/images/train/train0.jpg"


def names(images):
    return sorted(image.name for image in images)


def test_a_version_outlives_edits_to_its_source(project):
    data = dataset("d")
    first = project.version(data)
    photo(FIRST, seed="another picture")
    write("d/labels/train/train1.txt", "1 0.1 0.1 0.1 0.1\n")
    Path("d/images/train/train2.jpg").unlink()
    for kind, name in (("images", "train3.jpg"), ("labels", "train3.txt")):
        shutil.move(f"d/{kind}/train/{name}", f"d/{kind}/val")
    second = project.version(data)
    difference = first.compare(second)
    assert names(difference.added) == ["train0.jpg"]
    assert names(difference.removed) == ["train0.jpg", "train2.jpg"]
    assert names(difference.relabelled) == ["train1.jpg"]
    assert names(difference.moved) == ["train3.jpg"]
    assert not difference.settings_changed
    assert project.versions() == [first, second]
    shutil.rmtree("d")
    assert first.check() == second.check() == []
    shared = [version.folder / "images/train/train4.jpg" for version in (first, second)]
    assert shared[0].samefile(shared[1])


def test_link_shares_the_sources_files():
    version = YOLOProject("store", link=True).version(dataset("d"))
    assert (version.folder / "images/train/train0.jpg").samefile(FIRST)


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda v: write(v / "labels/train/train1.txt", ""), "train1.txt was changed"),
        (lambda v: photo(v / "images/val/val0.jpg", seed="x"), "val0.jpg was changed"),
        (lambda v: (v / "images/val/val0.jpg").unlink(), "val0.jpg is missing"),
        (lambda v: photo(v / "images/train/new.jpg"), "new.jpg was added"),
        (lambda v: write(v / "data.yaml", "train: x"), "data.yaml was changed"),
    ],
)
def test_a_version_edited_on_disk_stops_a_request(edit, fault, project):
    version = project.version(dataset("d"))
    source = contents("d")
    edit(version.folder)
    assert version.check()[0].endswith(fault)
    before = contents()
    with pytest.raises(UnlearnError, match=f"v1 was edited on disk.*{fault}"):
        project.unlearn([FIRST], purge=True)
    assert (contents(), contents("d")) == (before, source)


def test_an_edited_manifest_is_noticed(project):
    version = project.version(dataset("d"))
    for part in Path("store/yolo/parts").glob("*.json"):
        part.write_text(part.read_text().replace(digest(FIRST), "0" * 64))
    assert "manifest" in version.check()[0]


def test_a_deleted_folder_is_built_again(project):
    version = project.version(dataset("d"))
    before = contents(version.folder)
    shutil.rmtree(version.folder)
    assert contents(version.folder) == before


def test_unreadable_images_can_be_left_out(project):
    data = dataset("d")
    write(FIRST, "not a picture")
    with pytest.warns(UnlearnWarning, match=r"train0\.jpg"):
        assert project.version(data, unreadable="skip").splits == {"train": 5, "val": 3}


def test_an_image_is_found_however_it_is_named(project):
    data = dataset("d")
    shutil.copy(FIRST, "d/images/val/é copy.JPG")
    project.version(data, subjects={"train0.jpg": ["ann", "bob"], "d/images/val/val1.jpg": 7})
    elsewhere, image = shutil.copy(FIRST, "attachment.jpeg"), digest(FIRST)
    decomposed = unicodedata.normalize("NFD", "é copy.JPG")
    queries = [FIRST, Path(FIRST).resolve(), "train0.jpg", "train/train0.jpg", decomposed]
    traces = [project.trace(query) for query in [*queries, elsewhere, image, image.upper()]]
    Path(FIRST).unlink()
    for trace in [*traces, project.trace(FIRST), project.trace(subjects="bob")]:
        found = [(each.hash, each.split, each.name) for each in trace.images]
        assert found == [(image, "train", "train0.jpg"), (image, "val", "é copy.JPG")]
    assert names(project.trace(subjects=[7]).images) == ["val1.jpg"]


def test_a_name_of_several_images_is_refused(project):
    data = dataset("d")
    other = photo("d/images/val/train0.jpg", seed="other")
    project.version(data)
    before = contents()
    with pytest.raises(UnlearnError, match=f"(?s)2 different images.*{digest(other)}"):
        project.unlearn(["train0.jpg"], purge=True)
    assert contents() == before
    assert project.unlearn([other]).version.splits == {"train": 6, "val": 3}


def test_a_path_whose_image_was_replaced_is_ambiguous(project):
    project.version(dataset("d"))
    photo(FIRST, seed="blurred")
    with pytest.raises(UnlearnError, match="2 different images"):
        project.unlearn([FIRST])


def test_a_jpeg_is_known_before_and_after_ultralytics_rewrites_it(project, ultralytics):
    data = dataset("d")
    original = Path(FIRST).read_bytes() + b"trailer"
    for path in (FIRST, "original.jpg", "d/images/val/same.jpg"):
        Path(path).write_bytes(original)
    project.version(data)
    ultralytics.data.utils.check_image(FIRST)
    rewritten = Path(FIRST).read_bytes()
    assert rewritten != original
    for query in ("original.jpg", digest("original.jpg"), FIRST, digest(FIRST)):
        assert names(project.trace(query).images) == ["same.jpg", "train0.jpg"]
    project.unlearn("original.jpg", purge=True)
    assert (holders(original), holders(rewritten)) == ([Path("original.jpg").resolve()], [])


def test_lookalikes_are_shown_and_never_erased_unasked(project):
    data = dataset("d", train=30)
    with Image.open(photo(FIRST, size=200)) as image:
        image.resize((90, 90)).save("d/images/val/small.png")
        image.resize((120, 120)).save("chat.jpg", quality=40)
    project.version(data)
    trace = project.trace("chat.jpg")
    assert (trace.images, trace.unknown) == ([], ["chat.jpg"])
    assert {Path(match.path).name for match in trace.lookalikes} == {"train0.jpg", "small.png"}
    with pytest.raises(UnlearnError, match=r"look alike.*train0\.jpg"):
        project.unlearn("chat.jpg")
    bits = str(appearances([(FIRST, Path(FIRST).read_bytes())])[FIRST]).encode()
    assert holders(bits)
    result = project.unlearn("train0.jpg", purge=True)
    assert [Path(match.path).name for match in result.lookalikes] == ["small.png"]
    assert "small.png" in names(result.version.images())
    assert project.unlearn(result.lookalikes[0].hash, purge=True).version.splits["val"] == 3
    assert not holders(bits)


def test_turned_and_augmented_copies_are_lookalikes(project):
    data = dataset("d", train=30)
    with Image.open(FIRST) as image:
        for turn in Image.Transpose:
            image.transpose(turn).save(f"d/images/val/{turn.name}.png")
    for name in ("train0_jpg.rf.1f.jpg", "train0_jpg.rf.2e.jpg", "train00_jpg.rf.3d.jpg"):
        photo(f"d/images/train/{name}")
    project.version(data)

    def alike(query):
        return {Path(match.path).stem for match in project.trace(query).lookalikes}

    siblings = {"train0_jpg.rf.1f", "train0_jpg.rf.2e"}
    assert alike("train0.jpg") == {turn.name for turn in Image.Transpose} | siblings
    assert alike("train0_jpg.rf.1f.jpg") == {"train0_jpg.rf.2e"}
    assert alike(photo("mail/train00.jpg")) == {"train00_jpg.rf.3d"}


def test_a_request_that_empties_a_split_is_refused(project):
    project.version(dataset("d", val=1))
    before = contents()
    with pytest.raises(UnlearnError, match="'val' split of version v1 empty"):
        project.unlearn(["val0.jpg"], purge=True)
    assert contents() == before


@pytest.mark.parametrize(
    "images", [[], [3], [""], ["typo.jpg"], ["d"], ["d/data.yaml"], ["f" * 64]]
)
def test_a_request_for_no_known_image_is_refused(images, project):
    project.version(dataset("d"))
    with pytest.raises(UnlearnError):
        project.unlearn([FIRST, *images] if images else [])
    assert project.store.requests() == []


def test_an_unknown_image_can_be_barred_in_advance(project):
    data = dataset("d")
    project.version(data)
    result = project.unlearn([photo("new.jpg")], unknown="record")
    assert (result.unknown, result.version) == (["new.jpg"], None)
    shutil.copy("new.jpg", "d/images/train/renamed.jpg")
    with pytest.raises(UnlearnError, match=r"1 erased image.*renamed\.jpg"):
        project.version(data)


def test_a_second_request_keeps_the_first_erased(project):
    data = dataset("d")
    project.version(data)
    project.unlearn("train0.jpg")
    result = project.unlearn("train1.jpg")
    assert (result.version.name, result.version.parent) == ("v3", "v2")
    assert not {"train0.jpg", "train1.jpg"} & set(names(result.version.images()))
    assert project.unlearn("train0.jpg").version == result.version
    assert project.version(data, drop_erased=True) == result.version


def test_an_erased_subjects_later_images_are_barred(project):
    def owner(path):
        return "ann" if "0" in path.stem else None

    data = dataset("d")
    project.version(data, subjects=owner)
    assert project.unlearn(subjects="ann", purge=True).version.splits == {"train": 5, "val": 2}
    photo("d/images/train/later0.jpg")
    with pytest.raises(UnlearnError, match=r"later0\.jpg"):
        project.version(data, subjects=owner)


def test_a_readmitted_image_comes_back_in_a_new_version(project):
    data = dataset("d")
    assert project.version(data).folder.exists()
    image = digest(FIRST)
    project.unlearn(FIRST, purge=True)
    project.store.readmit(image, reason="renewed consent")
    version = project.version(dataset("d"))
    assert (version.name, version.splits["train"], version.check()) == ("v3", 6, [])
    assert digest(version.folder / "images/train/train0.jpg") == image


def test_a_purge_goes_by_content_and_spares_what_else_is_there(project):
    data = dataset("d")
    photo("d/images/train/train1.png", seed="shares a label")
    project.version(data)
    hashes = [digest(f"d/images/train/train{number}.jpg") for number in range(4)]
    photo(FIRST, seed="a new picture under the old name")
    shutil.move("d/images/train/train2.jpg", "d/images/val/moved.jpg")
    backup = shutil.copy("d/images/train/train3.jpg", "d/backup.jpg")
    Path("d/images/train/train3.jpg").unlink()
    before = contents("d")
    project.unlearn(hashes, purge=True)
    gone = {path.name for path in before.keys() - contents("d").keys()}
    assert gone == {"train1.jpg", "moved.jpg", "train2.txt", "train3.txt"}
    assert Path(backup).exists()


def test_a_purge_takes_an_images_line_out_of_a_list(project):
    dataset("d")
    lines = [f"./images/train/train{number}.jpg\r\n" for number in range(3)]
    write("d/train.txt", "\ufeff" + "".join(lines))
    project.version(write("d/data.yaml", "train: train.txt\nval: images/val\nnc: 2"))
    project.unlearn("train0.jpg", purge=True)
    assert Path("d/train.txt").read_bytes().decode() == "\ufeff" + "".join(lines[1:])


def test_a_purge_reaches_ndjson_and_its_renamed_copies(project, datasets_folder, ultralytics):
    data = ndjson("d")
    converted = ultralytics.data.utils.convert_ndjson_to_yolo_if_needed(data).parent
    project.version(data)
    pixels = Path("d/images/train/shot4.jpg").read_bytes()
    assert converted / "images/train/5.jpg" in holders(pixels)
    project.unlearn("shot4.jpg", purge=True)
    assert holders(pixels) == holders(b"shot4") == []
    assert not (converted / "labels/train/5.txt").exists()
    assert project.version(data).splits == {"train": 10, "val": 2}


def test_a_source_that_has_moved_is_reported(project):
    project.version(dataset("d"))
    shutil.move("d", "elsewhere")
    assert "could not be searched" in project.unlearn("train0.jpg", purge=True).notes[0]


def test_versions_and_traces_load_neither_torch_nor_ultralytics():
    dataset("d")
    script = (
        "import sys; from lightning_unlearn.integrations.yolo import YOLOProject as P\n"
        "p = P('store'); p.version('d'); p.trace('val0.jpg'); p.unlearn('val0.jpg', purge=True)\n"
        "print({'torch', 'ultralytics'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
