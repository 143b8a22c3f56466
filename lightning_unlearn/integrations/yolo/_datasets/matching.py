"""Whether two pictures are augmented copies of one photograph.

One is laid over the other in every mirroring, rotation and scale, the best few overlays are refined
to an affine map by least squares, and the pictures' detail is compared where they overlap.
"""

import io
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from scipy.ndimage import (
    binary_dilation,
    binary_erosion,
    gaussian_filter,
    map_coordinates,
)

Likeness = Literal["same", "doubtful", "different"]

_SIDE, _COARSE, _RADIUS = 64, 32, 8
_SCALES = 1.12 ** np.arange(-4, 5)
_ANGLES = np.radians(np.arange(0, 360, 10))
_CENTRES = np.array([(0, 0), (-12, -12), (-12, 12), (12, -12), (12, 12)])
_TRIED, _STEPS = 6, 6
_BLOCK = 8
_LEAST_OVERLAP = 0.2
_LEAST_DETAIL = 0.4
"""In grey levels. A picture with less, such as a blank wall, is like too many others."""
# Correlations of detail, and the worst block's disagreement as a multiple of the mean detail.
_SAME, _DIFFERENT, _WORST_BLOCK = 0.85, 0.7, 1.5

_DISC = np.hypot(*np.mgrid[-_RADIUS : _RADIUS + 1, -_RADIUS : _RADIUS + 1]) <= _RADIUS
_MIDDLE = (_SIDE - 1) / 2
_POINTS = np.vstack([np.indices((_SIDE, _SIDE)).reshape(2, -1) - _MIDDLE, np.ones(_SIDE**2)])


@dataclass(frozen=True)
class Picture:
    """A grey thumbnail. ``shown`` is false at padding, a rotation's corners and cut-outs."""

    grey: np.ndarray
    shown: np.ndarray

    @classmethod
    def of(cls, content: bytes) -> "Picture | None":
        try:
            with Image.open(io.BytesIO(content)) as file:
                file.draft("L", (2 * _SIDE, 2 * _SIDE))
                image = ImageOps.exif_transpose(file).convert("F")
        except Exception:  # Pillow's decoders raise many kinds.
            return None
        box = _without_padding(image)
        large = np.asarray(image.resize((2 * _SIDE,) * 2, Image.Resampling.BILINEAR, box), float)
        large = large * (255 / max(large.max(), 255))
        grey = gaussian_filter(large, 0.7).reshape(_SIDE, 2, _SIDE, 2).mean(axis=(1, 3))
        # A corner or a cut-out is pure black in places, and nearly so at its edge.
        black = binary_dilation(binary_erosion(large < 4, border_value=1), None, 6, large < 24)
        blank = binary_dilation(black.reshape(_SIDE, 2, _SIDE, 2).any(axis=(1, 3)), np.ones((3, 3)))
        # In a dark picture, black is the background.
        shown = ~blank if blank.mean() < 0.5 else np.ones_like(blank)
        return cls(grey, np.pad(shown[2:-2, 2:-2], 2))

    def detail(self, fine: float, coarse: float) -> np.ndarray:
        return _detail(self.grey, self.shown, fine, coarse)


def compare(one: Picture | None, other: Picture | None) -> Likeness:
    """A picture that is missing, blank or like the other only in part is doubtful."""
    if one is None or other is None:
        return "doubtful"
    if min(_band(each.grey, each.shown, 1, 3).std() for each in (one, other)) < _LEAST_DETAIL:
        return "doubtful"
    best = -1.0
    for source, target in ((one, other), (other, one)):
        levels = [(source.detail(*b), target.detail(*b)) for b in ((2, 8), (1, 4))]
        for overlay in _overlays(source, target):
            for own, theirs in levels:
                overlay = _refined(overlay, own, theirs, source.shown, target.shown)
            correlation, worst = _agreement(overlay, source, target)
            if correlation >= _SAME and worst <= _WORST_BLOCK:
                return "same"
            best = max(best, correlation)
    return "different" if best < _DIFFERENT else "doubtful"


def _without_padding(image: Image.Image) -> tuple[int, int, int, int]:
    """The box inside the plain bars that fit a picture to a square, which lie on opposite sides."""
    pixels, edges = np.asarray(image), []
    for axis in (0, 1):
        varied = np.flatnonzero(np.abs(pixels - pixels[0, 0]).max(axis=axis) > 16)
        length = pixels.shape[1 - axis]
        bar = int(min(varied[0], length - 1 - varied[-1])) if len(varied) else 0
        edges.append((bar, length - bar))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def _detail(grey: np.ndarray, shown: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    """With its contrast evened out, so that no one sharp edge decides a comparison."""
    band = _band(grey, shown, fine, coarse)
    energy = gaussian_filter(band**2, coarse + 1)
    return band / np.sqrt(energy + np.median(energy[shown]) + _LEAST_DETAIL**2)


def _band(grey: np.ndarray, shown: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    """What lies between two blurs. Light, and a layout such as a horizon, do not."""
    weights = shown.astype(float)
    sharp, soft = (
        gaussian_filter(grey * weights, sigma) / np.maximum(gaussian_filter(weights, sigma), 1e-6)
        for sigma in (fine, coarse)
    )
    return (sharp - soft) * weights


@cache
def _linear_maps() -> np.ndarray:
    cosines, sines = np.cos(_ANGLES), np.sin(_ANGLES)
    turns = np.array([[cosines, -sines], [sines, cosines]]).transpose(2, 0, 1)
    return np.concatenate([scale * turns * [1, side] for scale in _SCALES for side in (1, -1)])


def _overlays(source: Picture, target: Picture) -> list[np.ndarray]:
    """The likeliest maps from the target's points to the source's, by a few discs of the source."""
    maps, step = _linear_maps(), _SIDE // _COARSE
    coarse = np.pad(target.detail(1.5, 6)[::step, ::step], 2)
    windows = sliding_window_view(coarse, _DISC.shape)[..., _DISC]
    places = _unit(windows.reshape(-1, _DISC.sum()))
    detail = np.pad(source.detail(1.5, 6), _SIDE // 2)
    offsets = np.rint(maps @ ((np.argwhere(_DISC).T - _RADIUS) * step)).astype(int)
    found = []
    for centre in _CENTRES:
        rows, columns = (offsets[:, axis] + centre[axis] + _SIDE for axis in (0, 1))
        scores = _unit(detail[rows, columns]) @ places.T
        for index in np.argsort(-scores.max(axis=1))[:_TRIED]:
            corner = np.array(divmod(scores[index].argmax(), windows.shape[1]))
            shift = centre + 0.5 - maps[index] @ ((corner - 2 + _RADIUS) * step - _MIDDLE)
            found.append((scores[index].max(), np.column_stack([maps[index], shift])))
    return [overlay for _, overlay in sorted(found, key=lambda pair: -pair[0])[:_TRIED]]


def _unit(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(axis=-1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), 1e-6)


def _warped(overlay: np.ndarray, plane: np.ndarray) -> np.ndarray:
    """Zero wherever the overlay leads outside the plane."""
    points = overlay @ _POINTS + _MIDDLE
    return map_coordinates(plane.astype(float), points, order=1).reshape(_SIDE, _SIDE)


def _refined(
    overlay: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    source_shown: np.ndarray,
    target_shown: np.ndarray,
) -> np.ndarray:
    """Gauss-Newton steps, each of which explains the warped source as a slightly moved target."""
    slopes = [slope.ravel() * row for slope in np.gradient(target) for row in _POINTS]
    basis = np.column_stack([*slopes, target.ravel()])
    for _ in range(_STEPS):
        both = ((_warped(overlay, source_shown) > 0.99) & target_shown).ravel()
        rows, values = basis[both], _warped(overlay, source).ravel()[both]
        *moves, gain = np.linalg.lstsq(rows.T @ rows, rows.T @ values, rcond=None)[0]
        if gain <= 1e-3:
            break
        overlay = overlay - overlay[:, :2] @ np.reshape(moves, (2, 3)) / gain
    return overlay


def _agreement(overlay: np.ndarray, source: Picture, target: Picture) -> tuple[float, float]:
    """The correlation of their detail, and how far the least alike block disagrees."""
    both = (_warped(overlay, source.shown) > 0.99) & target.shown
    stretches = np.linalg.svd(overlay[:, :2], compute_uv=False)
    overlaps = both.mean() * np.array([1, stretches.prod()])
    if overlaps.min() < _LEAST_OVERLAP or overlaps.max() < 0.4 or stretches[0] > 2 * stretches[1]:
        return -1.0, np.inf
    own, theirs = (_detail(g, both, 0.8, 2.5) for g in (_warped(overlay, source.grey), target.grey))
    own, theirs = (plane / max(np.sqrt(np.mean(plane[both] ** 2)), 1e-6) for plane in (own, theirs))
    blocks = sliding_window_view((own - theirs) ** 2, (_BLOCK, _BLOCK))[::4, ::4]
    return float(np.mean(own[both] * theirs[both])), float(blocks.mean(axis=(2, 3)).max())
