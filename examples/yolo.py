"""Ann withdraws her photographs from a detector and from a model that was fine-tuned on it.

Needs the `yolo` extra. The pictures are drawn here, and the network is small enough for a CPU.
"""

import random
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw
from ultralytics import YOLO

from lightning_unlearn import UnlearnError
from lightning_unlearn.integrations.yolo import YOLOProject

NETWORK = """
nc: 2
reg_max: 4
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [16, 3, 2]], [-1, 1, Conv, [16, 3, 2]]]
head: [[[2], 1, Detect, [nc]]]
"""
root = Path(tempfile.mkdtemp(prefix="yolo-"))
settings = {"imgsz": 32, "batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.01, "cls": 3.0}
settings |= dict.fromkeys(("warmup_epochs", "mosaic", "scale", "translate", "hsv_s", "hsv_v"), 0)
settings |= {"val": False, "amp": False, "plots": False, "project": str(root / "runs")}


def draw_dataset(name: str, count: int) -> str:
    """Orange squares and blue discs. Every fifth picture is for validation."""
    chooser, folder = random.Random(name), root / name
    for number in range(count):
        kind, size = number % 2, chooser.randint(12, 20)
        x, y = chooser.randint(0, 32 - size), chooser.randint(0, 32 - size)
        picture = Image.new("RGB", (32, 32), tuple(chooser.choices(range(60), k=3)))
        pen = ImageDraw.Draw(picture)
        shape, colour = ((pen.rectangle, "orange"), (pen.ellipse, "deepskyblue"))[kind]
        shape((x, y, x + size - 1, y + size - 1), colour)
        split = "train" if number % 5 else "val"
        for part in ("images", "labels"):
            (folder / part / split).mkdir(parents=True, exist_ok=True)
        picture.save(folder / "images" / split / f"{name}{number}.png")
        box = " ".join(str(n / 32) for n in (x + size / 2, y + size / 2, size, size))
        (folder / "labels" / split / f"{name}{number}.txt").write_text(f"{kind} {box}\n")
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [square, disc]")
    return str(folder / "data.yaml")


street, yard = draw_dataset("street", 80), draw_dataset("yard", 20)
(root / "small.yaml").write_text(NETWORK)
project = YOLOProject(root / "store")

# Train as always. track() is the only change.
owners = {"street3.png": "ann", "street7.png": "ann"}
detector = project.track(YOLO(root / "small.yaml"), name="detector", subjects=owners)
detector.train(data=street, name="detector", epochs=10, **settings)
tuned = project.track(YOLO(detector.trainer.best), name="tuned", subjects={})
tuned.train(data=yard, name="tuned", epochs=1, **settings)

# The request arrives: see who saw the pictures, then erase them.
before = project.trace(subjects="ann", lookalikes=False)
result = project.unlearn(subjects="ann", purge=True)
after = project.trace(subjects="ann", lookalikes=False)

print(f"\nBefore:\n{before}\n\n{result}\n\nAfter:\n{after}\n")
# An auditor trains the models again from the store, and compares the bits.
print(f"The receipt replays: {project.verify(result, require='replay').ok}")

# Her pictures come back from a backup, and stay barred.
draw_dataset("street", 80)
try:
    project.track(YOLO(result.models["detector"])).train(data=street, **settings)
except UnlearnError as refusal:
    print(f"Refused: {refusal}")
