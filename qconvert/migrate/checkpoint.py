"""Migrates a `torch.save` file by editing its unpickled records, so that everything but the legacy formats survives."""

from dataclasses import replace
from typing import Any

from qconvert.formats.checkpoint.pickled_module import CONVOLUTION_STATE_LENGTH, flatten_module, module_state
from qconvert.formats.checkpoint.search import quantized_models
from qconvert.formats.containers import states
from qconvert.formats.containers.decoder import SCRIPT_OBJECTS, Decoder
from qconvert.formats.containers.encoder import SCRIPT_OBJECT, Encoder
from qconvert.formats.containers.pickler import dumps
from qconvert.formats.containers.records import ORDERED_DICT, Global, Record
from qconvert.formats.containers.torch_files import Container, StreamContainer
from qconvert.formats.containers.zip_writer import ZipContents
from qconvert.migrate.report import MigrationReport
from qconvert.migrate.state_dict import migrated_state_dict
from qconvert.model import Model, Origin
from qconvert.model.arrays import require
from qconvert.model.checks import checked
from qconvert.model.packing import CLASSES
from qconvert.script.values import Instance

# The dicts that every torch.nn.Module needs. Its __setstate__ adds the newer ones if they are missing.
MODULE_DICTS = ("_parameters", "_buffers", "_backward_hooks", "_forward_hooks", "_forward_pre_hooks", "_modules")


def migrate_checkpoint(container: Container, conv_version: int) -> tuple[ZipContents, MigrationReport]:
    saved, rewriter = container.unpickle(), _RecordRewriter(conv_version)
    report, decoder = rewriter.report, rewriter.decoder
    for model in quantized_models(saved).values():
        if module_state(model) is None:
            rewriter.state_dicts[id(model)] = migrated_state_dict(model, decoder, conv_version, report)
        else:
            Model(Instance("", flatten_module(model, decoder)[0]), Origin("", ""))  # raises if invalid
    pickled = dumps(saved, rewrite=rewriter.rewrite)
    report.changes.update(decoder.upgrades)
    report.changes["pickle stream"] += isinstance(container, StreamContainer)
    report.count_convolutions(decoder, conv_version)
    report.note_devices(pickled.storages)
    return ZipContents({"data": pickled}, has_byteorder=not container.is_before_2_1), report


class _RecordRewriter:
    def __init__(self, conv_version: int) -> None:
        self.report, self.decoder, self.encoder = MigrationReport(), Decoder(), Encoder(conv_version)
        self.state_dicts: dict[int, Record] = {}

    def rewrite(self, value: Any) -> Any:
        """Return one dict or record in the current format. The pickler calls this again for each value inside it."""
        if id(value) in self.state_dicts:
            return self.state_dicts[id(value)]
        if not isinstance(value, Record):
            return value
        if value.name == "torch._utils._rebuild_qtensor":
            match value.args:
                case (_, _, _, _, tuple((_, scale, *_)), *_) if not isinstance(scale, list):
                    return value
            return self.encoder.encode_object(self.decoder.decode(value), "")  # no qscheme, or scales as lists
        if value.name in SCRIPT_OBJECTS:
            return self._script_object(value)
        if value.name.startswith("torch.") and ".quantized." in value.name and isinstance(value.state, tuple):
            return self._module(value)
        return value

    def _script_object(self, record: Record) -> Record:
        state, class_name = checked(record.state, tuple[Any, str], "the state of a packed object")
        if class_name.startswith(f"{CLASSES}quantized.Conv"):
            self.report.convolution_states += 1
            layer = self.decoder.decode(record)
            version = states.convolution_version(checked(state, list[Any], "a convolution's state"))
            if version != self.encoder.conv_version:
                return self.encoder.encode_object(layer, self.decoder.paths[record])
        return replace(record, maker=SCRIPT_OBJECT)

    def _module(self, record: Record) -> Record:
        """Fix a quantized module that was pickled as a tuple. Current torch would restore a module that cannot run."""
        if len(record.state) == CONVOLUTION_STATE_LENGTH and record.is_new:
            self.report.changes["pickled convolution module that skips its constructor"] += 1
            # Call the constructor, since __setstate__ does not create MODULE_DICTS. It overwrites these dummy sizes.
            return replace(record, args=(1, 1, 1), is_new=False)
        if record.name.endswith(".LinearPackedParams") and ".sparse." not in record.name:
            self.report.changes["pickled linear parameters as a tuple"] += 1
            require(len(record.state) >= 3, f"it is damaged: the state of {record.name} is too short")
            weight, bias, training, *dtype = record.state
            packed = self.encoder.packed(f"{CLASSES}quantized.LinearPackedParamsBase", (weight, bias))
            own = {"training": training, "dtype": (*dtype, Global("torch", "qint8"))[0], "_packed_params": packed}
            return replace(record, state={name: ORDERED_DICT() for name in MODULE_DICTS} | own)
        return record
