"""Saves a language model in int8 shards with bitsandbytes and with torchao, and compares qconvert with each library.

usage: python benchmarks/int8_checkpoints.py [--model NAME] [--library NAME] [--keep FOLDER]

It needs transformers, accelerate, bitsandbytes and torchao. Everything runs in float32 on the CPU.
torchao leaves a GPT-2 as it is, since that has no nn.Linear to quantize.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TorchAoConfig

import qconvert

TOKENS = 256
LIBRARIES = {
    "bitsandbytes": lambda: BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: TorchAoConfig(Int8WeightOnlyConfig()),
}
# A child of this process would start with this one's memory, so a small one measures.
PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
PEAK += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"


def text():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        import this  # noqa: F401
    return printed.getvalue()


def distance(got, want):
    error, same = (got - want).abs().mean() / (want.max() - want.min()), got.argmax(-1) == want.argmax(-1)
    return f"mean error {error:.4%} of the logits' range, the same top token at {same.sum()} of {same.numel()}"


def peak_megabytes(*arguments):
    command = [sys.executable, "-c", PEAK, sys.executable, "-m", "qconvert", *arguments]
    return int(subprocess.check_output(command)) * (1 if sys.platform == "darwin" else 1024) / 1e6


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--library", choices=LIBRARIES, help="only this one")
    parser.add_argument("--keep", type=Path, help="a folder for the shards")
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model)(text(), return_tensors="pt").input_ids[:, :TOKENS]
    exact = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)(tokens).logits
    for library in [options.library] if options.library else LIBRARIES:
        with tempfile.TemporaryDirectory() as scratch:
            folder, output = (options.keep or Path(scratch)) / library, Path(scratch, "output.safetensors")
            settings = {"quantization_config": LIBRARIES[library](), "dtype": torch.float32, "device_map": "cpu"}
            model = AutoModelForCausalLM.from_pretrained(options.model, **settings)
            model.save_pretrained(folder, max_shard_size="40MB")
            size = sum(map(os.path.getsize, shards := list(folder.glob("*.safetensors")))) / 1e6
            print(f"{library}: {size:.0f} MB in {len(shards)} shards")
            theirs, ours = model(tokens).logits, qconvert.load(folder, model=folder)(tokens).logits
            print(f"  qconvert from {library}: {distance(ours, theirs)}")
            print(f"  qconvert from float: {distance(ours, exact)}")
            print(f"  {library} from float: {distance(theirs, exact)}")
            for command in ["scan"], ["inspect"], ["pack", "-o", output], ["unpack", "--to", "float", "-o", output]:
                print(f"  peak memory of {command[0]}: {peak_megabytes(*command, shards[0]):.0f} MB")


if __name__ == "__main__":
    main()
