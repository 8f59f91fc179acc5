"""The report of a migration: what was changed, and what could not be kept."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from qconvert.formats.containers import states
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.torch_files import SavedStorage
from qconvert.messages import listed


@dataclass
class MigrationReport:
    changes: Counter[str] = field(default_factory=Counter)  # how often each rule applied
    not_kept: list[str] = field(default_factory=list)
    convolution_states: int = 0  # packed convolution objects written; only these are affected by --conv-version
    notes: list[str] = field(default_factory=list)  # caveats that migrating cannot remove
    lost: list[str] = field(default_factory=list)  # the items of `not_kept` that make the original worth keeping

    @property
    def is_stale(self) -> bool:
        return any(self.changes.values())

    def leave_out(self, what: str) -> None:
        """Records a dropped item that made sense only in the old format, so dropping it loses nothing."""
        if what not in self.not_kept:
            self.not_kept.append(what)

    def lose(self, what: str) -> None:
        """Records a dropped item that only the original file will have, which rules out migrating in place."""
        self.leave_out(what)
        if what not in self.lost:
            self.lost.append(what)

    def note_devices(self, storages: Iterable[SavedStorage]) -> None:
        """Report tensors that move to the CPU. All are saved for the CPU, so that any machine can load the file."""
        if devices := sorted({storage.location for storage in storages} - {"cpu"}):
            self.lose(f"the device of the tensors on {listed(devices)}: they now load on the CPU")

    def count_convolutions(self, decoder: Decoder, wanted_version: int) -> None:
        """Recount old convolution states: the reader compared versions with the default, not with `wanted_version`."""
        for version, count in decoder.convolution_versions.items():
            self.changes[states.CONVOLUTION_RULE.format(version)] = 0 if version == wanted_version else count
