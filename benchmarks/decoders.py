"""Exports quantized language models, and compares decoding in onnxruntime with stock torch.

    python benchmarks/decoders.py [--threads 1] [--folder DIR] [MODEL ...]

It needs transformers, and a torch with its own quantized kernels. An export that is already in the folder is kept.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from torch.ao.quantization import quantize_dynamic

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
PROMPTS = [
    "translate English to German: The house is wonderful, and the garden behind it has many old trees and a pond.",
    "translate English to French: We leave tomorrow morning, if the weather is good.",
]
TOKENS, REPEATS = 24, 5


def float_model(name=None):
    """Also the export's --model."""
    name = name or os.environ["DECODER"]
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32, use_kernels=False).eval()


def exported(name, folder, method, threads):
    if not (path := folder / f"{method}.onnx").exists():
        command = [sys.executable, "-m", "qconvert", "export", folder / "state.pth", "--input", folder / "prompt.npz"]
        command += ["--model", "decoders:float_model", "--method", method, "-o", path]
        start = time.perf_counter()
        done = subprocess.run(
            command, cwd=Path(__file__).parent, env=os.environ | {"DECODER": name}, stdout=subprocess.PIPE, check=True
        )
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"export of {method}: {time.perf_counter() - start:.0f} s, highest peak so far {peak:.1f} GB")
        print(" ", done.stdout.decode().splitlines()[-1])
    print(f"{path.name}: {path.stat().st_size:,} bytes")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def run(session, feeds):
    names = (each.name.replace("present", "past_key_values") for each in session.get_outputs())
    return dict(zip(names, session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()}), strict=True))


def decode(decoder, encoder, prompt, start):
    """Greedy decoding. Returns the last token's logits at each step."""
    ids, mask = prompt["input_ids"], prompt["attention_mask"]
    cache = [each for each in decoder.get_inputs() if each.name.startswith("past_key_values")]
    feeds = {each.name: np.zeros((len(ids), each.shape[1], 0, each.shape[3]), np.float32) for each in cache}
    if encoder:
        feeds |= run(encoder, prompt)
        feeds |= {"encoder_hidden_states": feeds["last_hidden_state"], "encoder_attention_mask": mask}
        ids = np.full((len(ids), 1), start)
    steps = []
    for _ in range(TOKENS):
        feeds |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask, ids)}
        feeds |= run(decoder, feeds)
        steps.append(feeds["logits"][:, -1])
        ids, mask = steps[-1].argmax(-1)[:, None], np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    return np.stack(steps)


def positions(mask, ids):
    return ((mask.cumsum(1) - 1) * mask)[:, -ids.shape[1] :]


def fed(model, prompt, tokens, start):
    """The logits of a model in torch, with its own cache, if it is fed these tokens."""
    ids, mask = (torch.tensor(prompt[name]) for name in ("input_ids", "attention_mask"))
    encoded, cache, steps = None, {}, []
    if model.config.is_encoder_decoder:
        encoded, ids = model.get_encoder()(ids, mask), torch.full((len(ids), 1), start)
    for chosen in tokens:
        if encoded:
            result = model(decoder_input_ids=ids, encoder_outputs=encoded, attention_mask=mask, **cache)
        else:
            result = model(ids, attention_mask=mask, position_ids=positions(mask, ids), **cache)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        cache = {name: value for name, value in result.items() if isinstance(value, transformers.Cache)}
        steps.append(result.logits[:, -1].numpy())
        ids = torch.tensor(chosen)[:, None]
    return np.stack(steps)


def nudged(_module, args):
    """Changes each input of a layer in its last bit, or not at all."""
    return torch.nextafter(args[0], args[0] * torch.randint(3, args[0].shape))


def distances(got, wanted):
    """For each step the mean and worst error, as percentages of the logits' range, and the top-1 answers that agree."""
    errors = 100 * np.abs(got - wanted) / np.ptp(wanted, axis=-1, keepdims=True)
    return errors.mean((1, 2)), errors.max((1, 2)), (got.argmax(-1) == wanted.argmax(-1)).sum(1)


def seconds(*contenders):
    """The median for each. They take turns, so that a busy machine slows all alike."""
    times = [[] for _ in contenders]
    for _ in range(REPEATS):
        for contender, found in zip(contenders, times, strict=True):
            start = time.perf_counter()
            contender()
            found.append(time.perf_counter() - start)
    return map(statistics.median, times)


def compare(name, folder, threads):
    print(f"\n{name}")
    original = float_model(name)
    stock, has_encoder = quantize_dynamic(original, {torch.nn.Linear}), original.config.is_encoder_decoder
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right" if has_encoder else "left")
    prompt = dict(tokenizer(PROMPTS, padding=True, return_tensors="np", return_token_type_ids=False))
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(stock.state_dict(), folder / "state.pth")
    np.savez(folder / "prompt.npz", **prompt)
    print(f"state.pth: {(folder / 'state.pth').stat().st_size:,} bytes")
    encoder = exported(name, folder, "encode", threads) if has_encoder else None
    decoder, start = exported(name, folder, "decode", threads), stock.generation_config.decoder_start_token_id

    logits = decode(decoder, encoder, prompt, start)
    tokens = logits.argmax(-1)
    wanted = fed(stock, prompt, tokens, start)
    layers = [each for each in stock.modules() if isinstance(each, torch.ao.nn.quantized.Linear)]
    hooks = [each.register_forward_pre_hook(nudged) for each in layers]
    others = {"onnxruntime": logits, "stock, last bits changed": fed(stock, prompt, tokens, start)}
    for hook in hooks:
        hook.remove()
    others["the float model"] = fed(original, prompt, tokens, start)
    columns = [distances(each, wanted) for each in others.values()]
    print("Distance from stock: mean and worst error in % of the range, and top-1 answers that agree")
    print("step", *(f"{title:>26}" for title in others))
    for step in range(TOKENS):
        print(f"{step + 1:4}", *(f"{a[step]:14.3f}{b[step]:8.3f}{c[step]:4}" for a, b, c in columns))
    print(" all", *(f"{a.mean():14.3f}{b.max():8.3f}{c.sum():4}" for a, b, c in columns))
    print("text:", json.dumps(tokenizer.batch_decode(tokens.T)))

    options = {name: torch.tensor(value) for name, value in prompt.items()}
    options |= {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "num_beams": 1}
    ours, theirs = seconds(lambda: decode(decoder, encoder, prompt, start), lambda: stock.generate(**options))
    print(f"{TOKENS} tokens: onnxruntime {ours:.3f} s, stock's generate {theirs:.3f} s, ratio {ours / theirs:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name in options.models:
            compare(name, (options.folder or Path(scratch)).resolve() / name.replace("/", "_"), options.threads)


if __name__ == "__main__":
    main()
