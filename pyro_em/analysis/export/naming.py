"""Names and labels for the dimensions of arrays: from plates, from pandas, and from the user."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...program import Plate, Program, Role, Site
from ..feedback import Feedback
from ..observations import full_shape, site_observing
from ..tracks import Track

SAMPLE_DIMS = ("chain", "draw")
SOURCE = "source_row"  # the labels of rows that repeat


def storable(name: Any) -> str:
    """A name that xarray and netCDF take."""
    name = str(name).replace("/", "_")
    return name + "_" * (name in (*SAMPLE_DIMS, SOURCE, ""))


def plain_labels(axis: Any) -> np.ndarray:
    """Labels as numbers, times or text, which netCDF can hold."""
    labels = np.asarray(axis)
    return labels if labels.dtype.kind in "iufM" else np.array([str(label) for label in axis])


def _series(track: Track) -> str:
    """For series that are written one after another: the name of their sequential plate."""
    return track.site.loops[0][0] if track.site and track.site.loops else "series"


class Naming:
    """Gives each variable its dimensions. One name always has one size, and is never also a variable's."""

    def __init__(
        self,
        program: Program,
        variables: Iterable[str],
        labels: Mapping[str, Sequence],
        coords: Mapping[str, Any],
        dims: Mapping[str, Sequence[str]],
        feedback: Feedback,
    ) -> None:
        self.feedback = feedback
        self.program, self.given = program, {name: [d] if isinstance(d, str) else d for name, d in dims.items()}
        if unknown := sorted(dims.keys() - (variables := set(variables))):
            raise ValueError(f"`dims` names {unknown[0]!r}, which is not a parameter, site or argument of the model")
        self.taken: set[str] = set()
        self.variables: dict[str, str] = {}  # the name that each is stored under
        for name in sorted(variables, key=lambda name: (storable(name) != name, name)):
            stored = storable(name)
            while stored in self.taken:
                stored += "_"
            self.taken.add(stored)
            self.variables[name] = stored
        self.sizes: dict[str, int] = {}
        self.chosen = {storable(name): plain_labels(values) for name, values in coords.items()}
        self.labels: dict[str, np.ndarray] = {}
        self._renamed: dict[str, str] = {}  # plates that the user's `dims` give another name
        for site in program.sites:
            own = self.given.get(site.name, ()) if not site.hidden else ()
            self._renamed |= {p.name: own[site.axis(p)] for p in site.plates if p.name and site.axis(p) < len(own)}
        plate = program.row_plate
        row = (
            self._plate_name(plate.name)
            if plate
            else next((_series(own) for own in feedback.tracks if own.several), "")
        )
        self.row = self._claim(row or "row", program.rows)
        for name, axes in labels.items():
            self._take_labels(name, axes)

    def _plate_name(self, name: str) -> str:
        return self._renamed.get(name, name)

    def _claim(self, name: str, size: int) -> str:
        name = storable(name)
        while name in self.taken or self.sizes.setdefault(name, size) != size:
            name += "_dim"
        return name

    def _take_labels(self, name: str, axes: Sequence) -> None:
        value = self.program.named_arguments[name]
        pairs = list(zip(self.of_argument(name, value), axes, strict=False))
        if source := self.feedback.sources.get(name):  # its first entries may serve only as lags
            track, at, offset = source
            pairs += [(self.time(track), axis[offset : offset + track.length]) for axis in axes[at : at + 1]]
        for dim, axis in pairs:
            if len(axis) == self.sizes[dim] and len(set(labels := plain_labels(axis))) == len(labels):
                self.labels.setdefault(dim, labels)

    def _dims(self, name: str, shape: Sequence[int], known: Mapping[int, str]) -> list[str]:
        given = self.given.get(name, ())
        if len(given) > len(shape):
            raise ValueError(f"`dims` gives {name!r} {len(given)} dimensions, but it has shape {tuple(shape)}")
        dims: list[str] = []
        for axis, size in enumerate(shape):
            own = given[axis] if axis < len(given) else None
            if own and self.sizes.get(storable(own), size) != size:
                raise ValueError(f"`dims`: {own!r} has size {self.sizes[storable(own)]}, but {size} in {name!r}")
            dim = self._claim(own or known.get(axis) or f"{name}_dim_{axis}", size)
            dims.append(self._claim(f"{dim}_{axis}", size) if dim in dims else dim)
        return dims

    def of_site(self, site: Site) -> list[str]:
        """From its plates."""
        known = {site.axis(plate): self._plate_name(plate.name) for plate in site.plates}
        known |= {site.axis(plate): self.row for plate in site.plates if self._holds_rows(site, plate)}
        return self._dims(site.name, full_shape(site), known)

    def _holds_rows(self, site: Site, plate: Plate) -> bool:
        return plate == self.program.row_plate and not (site.role is Role.OBSERVED and self.program.units[0].row_of)

    def time(self, track: Track) -> str:
        """The dimension of a track's steps."""
        tracks = [own for own in self.feedback.tracks if own.timeline is track.timeline]
        given = [*(dim for own in tracks for dim in self.given.get(own.name, ())[own.axis :][:1] if dim), "time"]
        return self._claim(given[0], track.length)

    def _series_dims(self, track: Track) -> list[str]:
        plates = [self._claim(self._plate_name(own.name) or "series", own.size) for own in track.timeline.plates]
        return [self._claim(_series(track), len(track.timeline.lengths)) for _ in range(track.several)] + plates

    def of_track(self, track: Track, name: str, shape: Sequence[int]) -> list[str]:
        """For the stacked array of this name."""
        site, series = track.site, self._series_dims(track)
        plates = [] if site is None else [(site.axis(own), own.name) for own in site.plates]
        known = {track.position(axis) + 1: self._plate_name(own) for axis, own in plates if axis >= track.inner}
        known |= dict(enumerate(series[: track.axis])) | {track.axis: self.time(track)}
        return self._dims(name, shape, known)

    def of_parameter(self, name: str, shape: Sequence[int]) -> list[str]:
        """From its plates, if it is a site with a prior."""
        site = next((site for site in self.program.sites if site.name == name), None)
        return self._dims(name, shape, {}) if site is None else self.of_site(site)

    def of_array(self, name: str, shape: Sequence[int]) -> list[str]:
        """For a value outside any plate: a dimension as long as the rows, or as long data, is taken for them."""
        long = [plate for unit in self.program.units for site in unit.row_of for plate in site.plates[:1] if plate.name]
        names = {plate.size: self._plate_name(plate.name) for plate in long} | {self.program.rows: self.row}
        known = {list(shape).index(size): dim for size, dim in names.items() if size > 1 and size in shape}
        return self._dims(name, shape, known)

    def of_argument(self, name: str, value: Tensor) -> list[str]:
        """Those of the site that observes it, if one does."""
        if self.feedback.tracks and name in self.feedback.arguments and (time := self.feedback.time_of(name)):
            track = self.feedback.sources[time[0]].track
            known = {time[1]: self.time(track) if value.shape[time[1]] == track.length else "data_time"}
            if name in self.feedback.sources and value.dim() > track.axis == time[1]:
                shape = track.stack(self.feedback.numbers).shape
                if shape == value.shape:
                    return self.of_track(track, track.name, shape)
            for dim in self._series_dims(track):
                free = (at for at, size in enumerate(value.shape) if size == self.sizes[dim] and at != time[1])
                known |= dict.fromkeys([at for at in free if at not in known][:1], dim)
            return self._dims(name, value.shape, known)
        site = None if name in self.given else site_observing(self.program, value)
        return self.of_array(name, value.shape) if site is None else self.of_site(site)

    def coords(self, dims: Iterable[str]) -> dict[str, np.ndarray]:
        """The labels along these dimensions: the user's, else those from pandas, else the positions."""
        found = {dim: self.chosen.get(dim, self.labels.get(dim, np.arange(self.sizes[dim]))) for dim in dims}
        for dim, labels in found.items():
            if len(labels) != self.sizes[dim]:
                raise ValueError(f"`coords` gives {dim!r} {len(labels)} labels, but its size is {self.sizes[dim]}")
        return found
