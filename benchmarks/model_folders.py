"""Runs dynamically quantized Hugging Face models from a state dict and a folder, beside stock torch.

    python benchmarks/model_folders.py [MODEL ...]

It needs transformers, and a torch with its own quantized kernels. The folder has no weights. Peak memory is that of a
process which only loads the model, with the folder and then with the class built on the CPU. It is read on Linux.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from torch.ao.quantization import quantize_dynamic

import qconvert

MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBertForSequenceClassification",
    "distilbert/distilbert-base-uncased": "DistilBertModel",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
}
LOAD = """
import re, sys, qconvert, transformers
folder, cls = sys.argv[1], getattr(transformers, sys.argv[2])
model = folder if sys.argv[3] == "folder" else cls(cls.config_class.from_pretrained(folder))
qconvert.load(f"{folder}/state.pth", model=model)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


def compare(name: str, folder: Path) -> str:
    ids = torch.tensor([[101, 2023, 3185, 2003, 2307, 1010, 2428, 102]])
    examples = {"pixel_values": torch.randn(1, 3, 224, 224), "input_features": torch.randn(1, 80, 3000)}
    model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32).eval()
    stock = quantize_dynamic(model, {torch.nn.Linear})
    torch.save(stock.state_dict(), folder / "state.pth")
    for file in ["config.json", *["generation_config.json"] * model.can_generate()]:
        (folder / file).write_bytes(Path(transformers.utils.cached_file(name, file)).read_bytes())

    ours, x = qconvert.load(folder / "state.pth", model=folder), examples.get(model.main_input_name, ids)
    others = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    found = [f"same bits: {torch.equal(ours(x, **others)[0], stock(x, **others)[0])}"]
    if model.can_generate():
        found.append(f"same tokens: {torch.equal(*(each.generate(x, max_new_tokens=8) for each in (ours, stock)))}")
    for way in ("folder", "class"):
        command = [sys.executable, "-c", LOAD, folder, MODELS[name], way]
        peak = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        found.append(f"peak with the {way}: {peak} MB")
    return ", ".join(found)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.backends.quantized.engine = "fbgemm"
    torch.manual_seed(0)
    for each in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
            print(f"{each}: {compare(each, Path(temporary))}", flush=True)
