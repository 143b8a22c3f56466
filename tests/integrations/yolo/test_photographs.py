"""A photograph is all of its exported copies, and no other upload that has its name."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from lightning_unlearn import UnlearnError, UnlearnWarning
from lightning_unlearn.integrations.yolo import frames_and_tiles
from tests.integrations.yolo.making import (
    contents,
    dataset,
    digest,
    exported,
    holders,
    photo,
    same_tensors,
    train,
    verdicts,
)

THREE = ("mirrored", "cropped", "tilted")


def names(version):
    return {image.name for image in version.images()}


@pytest.mark.parametrize("query", ["copy", "upload", "subject", "original"])
def test_every_copy_goes_however_the_photograph_is_named(query, project):
    data, copies = dataset("d"), exported("d", "at home.jpg", *THREE)
    kept = exported("d", "at work.jpg", "mirrored")
    project.version(data, subjects={copies[1].name: "ann"})
    with Image.open(copies[0]) as image:
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("at home.png")
    images = {"copy": copies[0].name, "upload": "at home.jpg", "original": "at home.png"}
    request = {"images": images[query]} if query in images else {"subjects": "ann"}

    before = contents()
    plan = project.unlearn(**request, dry_run=True)
    assert plan.images == sorted(copies)
    assert all(str(copy) in str(plan) for copy in copies)
    assert contents() == before

    result = project.unlearn(**request, purge=True)
    assert [path.exists() for path in (*copies, *kept)] == [False, False, False, True]
    assert result.version.splits["train"] == 7
    # A receipt lists a subject in place of their image, and an original beside its copies.
    listed = len(json.loads(result.receipt.read_text())["samples"])
    assert listed == {"subject": 2, "original": 4}.get(query, 3)
    assert holders(b"at-home") == []
    assert project.unlearn(**request, purge=True).status == "nothing_to_do"


def test_the_model_equals_one_that_had_no_copy_and_the_next_export_is_refused(project, ultralytics):
    data, copies = dataset("d"), exported("d", "a.jpg", *THREE)
    train(project, "m", data)
    assert [exposure.verdict for exposure in project.trace("a.jpg")] == ["trained"] * 3
    result = project.unlearn(copies[2], purge=True)
    assert same_tensors(result.models["m"], train(None, "fresh", dataset("never"))[1])

    again, [copy] = dataset("next"), exported("next", "a.jpg", "dimmed")
    with pytest.raises(UnlearnError, match=copy.name):
        train(project, "m", again)
    assert verdicts(project, "a.jpg") == {"m": "clean"}


def test_an_unrelated_upload_of_the_same_name_stays(project):
    data, own = dataset("d"), exported("d", "IMG_0001.jpg", "mirrored", "tilted")
    other = exported("d", "IMG_0001.jpg", "cropped", "dimmed", seed="another camera")
    project.version(data)
    with pytest.raises(UnlearnError, match="matches 2 different images"):
        project.unlearn("IMG_0001.jpg", purge=True)
    result = project.unlearn(own[0], purge=True)
    assert [path.exists() for path in (*own, *other)] == [False, False, True, True]
    assert {Path(match.path) for match in result.lookalikes} == set(other)

    # The next export renames it too, and it is known by the pictures that stayed.
    again, [renamed] = (
        dataset("next"),
        exported("next", "IMG_0001.jpg", "tilted", seed="another camera"),
    )
    assert renamed.name in names(project.version(again))


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_doubtful_copy_is_refused_until_the_request_says_what_it_is(is_copy, project):
    data, (own, blank) = dataset("d"), exported("d", "a.jpg", "tilted", "blank")
    project.version(data)
    assert project.trace(own, lookalikes=False).doubtful == {digest(blank): str(blank)}
    before = contents()
    with pytest.raises(UnlearnError, match=rf"(?s)unrelated=.*{blank.name}"):
        project.unlearn(own, purge=True)
    with pytest.raises(UnlearnError, match=r"unrelated= names 'typo\.jpg'"):
        project.unlearn(own, unrelated="typo.jpg")
    assert contents() == before
    request = {"images": [own, blank]} if is_copy else {"images": own, "unrelated": blank.name}
    version = project.unlearn(**request, purge=True).version
    assert blank.exists() == (blank.name in names(version)) == (not is_copy)
    assert project.version(data) == version


def test_a_copy_that_cannot_be_matched_is_missed_by_the_count(project):
    data, [own] = dataset("d"), exported("d", "a.jpg", "tilted")
    [mosaic] = exported("d", "a.jpg", "mirrored", seed="mostly other pictures")
    exported("d", "b.jpg", "tilted", "mirrored")
    project.version(data)
    with pytest.raises(UnlearnError, match=mosaic.name):
        project.unlearn(own)


def test_a_new_export_is_compared_with_pictures_that_are_still_there(project):
    data, [own] = dataset("d"), exported("d", "a.jpg", "tilted")
    project.version(data)
    project.unlearn(own)
    other, [stranger] = dataset("other"), exported("other", "a.jpg", "cropped", seed="other")
    again, [copy] = dataset("next"), exported("next", "a.jpg", "cropped")
    [mosaic] = exported("next", "a.jpg", "mirrored", seed="mostly other pictures")
    with pytest.raises(UnlearnError, match=copy.name):
        project.version(again)
    with pytest.warns(UnlearnWarning, match=mosaic.name):
        assert project.version(again, drop_erased=True).splits["train"] == 6
    assert stranger.name in names(project.version(other))


def test_after_a_purge_a_namesake_needs_the_users_word(project):
    data, [own] = dataset("d"), exported("d", "a.jpg", "tilted")
    project.version(data)
    project.unlearn(own, purge=True)
    [new] = exported("d", "a.jpg", "cropped", seed="other")
    assert project.unlearn(own, purge=True).unpurgeable == [new]
    upload = photo("d/images/train/a.png")
    with pytest.raises(UnlearnError, match=r"2 erased images.*a\.png.*unrelated="):
        project.version(data)
    version = project.version(data, unrelated=[new, upload])
    assert {new.name, "a.png"} < names(version)
    assert project.version(data) == version


def test_an_uploads_name_gives_its_copies_a_subject(project):
    data, copies = dataset("d"), exported("d", "a.jpg", "tilted", "blank")
    project.version(data, subjects={"a.jpg": "ann"})
    assert project.unlearn(subjects="ann").images == sorted(copies)


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("door_mp4-0012_jpg.rf.0a1b.jpg", "door"),
        ("my door_frame_000012.png", "my door"),
        ("map_tile_3_4.jpg", "map"),
        ("P0001__1024__0___824.jpg", "P0001"),
        ("map_0_512_512_1024.jpg", "map"),
        ("IMG_2024_01_02_1234.jpg", None),
        ("IMG_2024_11_12_1234.jpg", None),
        ("IMG_0001.jpg", None),
        ("frame_12.jpg", None),
    ],
)
def test_frames_and_tiles_are_known_by_name(name, subject):
    assert frames_and_tiles(Path("d", name)) == subject


def test_a_video_is_erased_with_the_frames_that_come_later(project):
    data = dataset("d")
    frames = [photo(f"d/images/train/door_mp4-{n}.jpg").resolve() for n in (1, 2)]
    photo("d/images/train/yard_mp4-1.jpg")
    project.version(data, subjects=frames_and_tiles)
    assert project.unlearn(subjects="door", purge=True).images == frames
    shutil.copy(photo("later.jpg"), "d/images/val/door_mp4-3.jpg")
    with pytest.raises(UnlearnError, match="door_mp4-3"):
        project.version(data, subjects=frames_and_tiles)
