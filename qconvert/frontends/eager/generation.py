"""The methods `encode` and `decode`, which a generating model of transformers gets if it has none of those names.

They take and return the model's cache as plain tensors, under the names that Optimum gives them.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.errors import BadInput, Unsupported
from qconvert.formats.inputs import Parameters
from qconvert.script.source import expression

Tensors = dict[str, Tensor]
PAST, PRESENT = "past_key_values", "present"
CACHE_NAME = re.compile(rf"{PAST}\.\d+(\.decoder|\.encoder)?\.(key|value)")
CACHE_PARAMETERS = ("cache", PAST)  # of `forward`, by release
KEY_AND_VALUE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
WITHOUT_CACHE = "Leave out --method, for a model that takes all its tokens at every call."


def generating_method(module: Any, method: str) -> "GeneratingMethod | None":
    transformers = sys.modules.get("transformers")  # it is there if the user's class has imported it
    if method not in ("encode", "decode") or transformers is None or hasattr(module, method):
        return None
    if not isinstance(module, transformers.GenerationMixin):
        return None
    if module.config.is_encoder_decoder:
        return (Encode if method == "encode" else DecodeEncoded)(module, transformers)
    if method == "encode":
        raise BadInput("the model has no encoder", "Use --method decode.")
    return Decode(module, transformers)


class GeneratingMethod:
    """One call of the model. Its arguments are a prompt, or all that `inputs` would make of one."""

    def __init__(self, model: nn.Module, transformers: Any) -> None:
        self.model: Any = model
        self.transformers, self.takes = transformers, inspect.signature(model.forward).parameters

    @property
    def parameters(self) -> Parameters:
        return dict.fromkeys([self.model.main_input_name, "attention_mask"])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensors:
        return self.run(self.named(args, kwargs))

    def run(self, given: Tensors) -> Tensors:
        raise NotImplementedError

    def inputs(self, given: Tensors, call: Callable[[str], Tensors]) -> Tensors:
        """All the inputs of an export, in order. `call` runs a method of the model on `given`."""
        return self._prompt(given)

    def tied_axes(self, inputs: Tensors) -> list[set[tuple[str, int]]]:
        """For each length that varies, the axes that grow with it."""
        return [{(name, 1) for name in inputs}] if "input_ids" in inputs else []

    def named(self, args: Any, kwargs: Any) -> Tensors:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        if isinstance(given.get(PAST), dict):
            given |= {f"{PAST}.{key}": value for key, value in given.pop(PAST).items()}
        names = self.parameters.keys() - {PAST}
        for name, value in given.items():
            if not (isinstance(value, Tensor) and (name in names or CACHE_NAME.fullmatch(name))):
                cause = f"the input {name.removeprefix(f'{PAST}.')} is not one of {', '.join(self.parameters)}"
                raise BadInput(cause, f"Give only those, as tensors, and name a cache's as in {PAST}.0.key.")
        if len(args) > len(self.parameters) or given.keys().isdisjoint([self.model.main_input_name, "input_ids"]):
            raise BadInput(f"the prompt must be {self.model.main_input_name}", "An attention_mask may come with it.")
        return given

    def _prompt(self, given: Tensors) -> Tensors:
        prompt = {name: given[name] for name in (self.model.main_input_name, "attention_mask") if name in given}
        if "input_ids" in prompt:
            prompt.setdefault("attention_mask", torch.ones_like(prompt["input_ids"]))
        return prompt

    def _start_tokens(self, like: Tensor) -> Tensor:
        configs = self.model.generation_config, self.model.config
        tokens = [getattr(each, name, None) for name in ("decoder_start_token_id", "bos_token_id") for each in configs]
        start = next((token for token in tokens if isinstance(token, int)), 0)
        return torch.full((like.shape[0], 1), start, device=like.device)

    def _cache(self, given: Tensors, part: str = "") -> Any:
        """It keeps every token, also under a sliding window, since its length is all that says how many came."""
        cache, layer = self.transformers.DynamicCache(), 0
        while f"{PAST}.{layer}{part}.key" in given:
            cache.update(*(given[f"{PAST}.{layer}{part}.{kind}"] for kind in ("key", "value")), layer)
            layer += 1
        return cache

    def _forward(self, cache: Any, **arguments: Any) -> Any:
        own = getattr(self.transformers.DynamicCache(config=self.model.config), "layers", None)
        if own is None:
            raise Unsupported(f"transformers {self.transformers.__version__} is too old", "Install 4.56 or later.")
        parameter = next((name for name in CACHE_PARAMETERS if name in self.takes), None)
        if parameter is None or {type(layer).__name__ for layer in own} - KEY_AND_VALUE_LAYERS:
            raise Unsupported("what it keeps between tokens is not a key and a value for each layer", WITHOUT_CACHE)
        return self.model(**arguments, **{parameter: cache}, use_cache=True, return_dict=True)


class Decode(GeneratingMethod):
    """`decode` of a model that is only a decoder."""

    @property
    def parameters(self) -> Parameters:
        names = ["input_ids", "attention_mask", *["position_ids"] * ("position_ids" in self.takes)]
        return dict.fromkeys(names) | {PAST: expression("Dict[str, Tensor]")}

    def run(self, given: Tensors) -> Tensors:
        cache = self._cache(given)
        logits = self._forward(cache, **self._tokens(given)).logits
        return {"logits": logits, **dict(_present(cache))}

    def inputs(self, given: Tensors, call: Callable[[str], Tensors]) -> Tensors:
        past = _past_for(call("decode"), given)
        return self._tokens(given) | past

    def tied_axes(self, inputs: Tensors) -> list[set[tuple[str, int]]]:
        new = {(name, 1) for name in inputs if not name.startswith(PAST)}
        return [new, {("attention_mask", 1), *((name, 2) for name in inputs if name.startswith(PAST))}]

    def _tokens(self, given: Tensors) -> Tensors:
        """Positions count the tokens that are not padding, as in `generate`."""
        ids, first = given["input_ids"], given.get(f"{PAST}.0.key")
        past = 0 if first is None else first.shape[2]
        shape = ids.shape[0], past + ids.shape[1]
        mask = given["attention_mask"] if "attention_mask" in given else ids.new_ones(shape)
        if mask.shape != shape:  # transformers would pad it, and so hide the newest tokens
            raise BadInput(
                f"attention_mask has the shape {tuple(mask.shape)}, and not {shape}",
                "Give it a column for each token of the cache, and for each new one.",
            )
        tokens = {"input_ids": ids, "attention_mask": mask}
        if "position_ids" in given:
            tokens["position_ids"] = given["position_ids"]
        elif "position_ids" in self.takes:
            tokens["position_ids"] = ((mask.long().cumsum(1) - 1) * mask.long())[:, past:]
        return tokens


class Encode(GeneratingMethod):
    """The encoder, with the keys and values that the decoder's layers make of its result and then use at each call."""

    def run(self, given: Tensors) -> Tensors:
        prompt, cache = self._prompt(given), self.transformers.EncoderDecoderCache(self._cache({}), self._cache({}))
        result = self._forward(cache, **prompt, decoder_input_ids=self._start_tokens(next(iter(prompt.values()))))
        return {
            "last_hidden_state": result.encoder_last_hidden_state,
            **dict(_present(cache.cross_attention_cache, ".encoder")),
        }


class DecodeEncoded(GeneratingMethod):
    """`decode` of an encoder-decoder. Given the encoder's input, it is the first call, from the start token."""

    @property
    def parameters(self) -> Parameters:
        names = ["input_ids", "encoder_hidden_states", "encoder_attention_mask"]
        return super().parameters | dict.fromkeys(names) | {PAST: expression("Dict[str, Tensor]")}

    def run(self, given: Tensors) -> Tensors:
        given = self._after_encoder(given, lambda _: Encode(self.model, self.transformers).run(given))
        own = self._cache(given, ".decoder")
        result = self._forward(
            self.transformers.EncoderDecoderCache(own, self._cache(given, ".encoder")),
            decoder_input_ids=given["input_ids"],
            encoder_outputs=self.transformers.modeling_outputs.BaseModelOutput(given["encoder_hidden_states"]),
            attention_mask=given.get("encoder_attention_mask"),
        )
        return {"logits": result.logits, **dict(_present(own, ".decoder"))}

    def inputs(self, given: Tensors, call: Callable[[str], Tensors]) -> Tensors:
        found = _past_for(call("decode"), given) | self._after_encoder(given, call)
        layers = sorted((name for name in found if name.startswith(PAST)), key=lambda x: (int(x.split(".")[1]), x))
        names = ["input_ids", "encoder_hidden_states", "encoder_attention_mask", *layers]
        return {name: found[name] for name in names if name in found}

    def tied_axes(self, inputs: Tensors) -> list[set[tuple[str, int]]]:
        own, encoded = ({(name, 2) for name in inputs if part in name} for part in (".decoder.", ".encoder."))
        length = inputs["encoder_hidden_states"].shape[1]  # the mask of a speech encoder is longer than its result
        encoded |= {(name, 1) for name, x in inputs.items() if name.startswith("encoder_") and x.shape[1] == length}
        return [{("input_ids", 1)}, own, *[encoded] * (self.model.main_input_name == "input_ids")]

    def _after_encoder(self, given: Tensors, call: Callable[[str], Tensors]) -> Tensors:
        if "encoder_hidden_states" in given:
            if "attention_mask" in given:
                raise BadInput("its decoder takes no attention_mask", "Name the encoder's encoder_attention_mask.")
            return given
        if others := given.keys() - self._prompt(given).keys():
            raise BadInput(f"{min(others)} is given without encoder_hidden_states", "Give only the encoder's inputs.")
        encoded, mask = call("encode"), self._prompt(given).get("attention_mask")
        states = encoded.pop("last_hidden_state")
        found = {"input_ids": self._start_tokens(states), "encoder_hidden_states": states}
        found |= {} if mask is None else {"encoder_attention_mask": mask}
        return found | {name.replace(PRESENT, PAST): value for name, value in encoded.items()}


def _present(cache: Any, part: str = "") -> Iterator[tuple[str, Tensor]]:
    if not cache.layers or any(layer.keys is None for layer in cache.layers):
        raise Unsupported("it does not fill its cache with a key and a value for each layer", WITHOUT_CACHE)
    for index, layer in enumerate(cache.layers):
        yield f"{PRESENT}.{index}{part}.key", layer.keys
        yield f"{PRESENT}.{index}{part}.value", layer.values


def _past_for(outputs: Tensors, given: Tensors) -> Tensors:
    """The cache that was given, or else an empty one."""
    empty = {name.replace(PRESENT, PAST): x[:, :, :0] for name, x in outputs.items() if name.startswith(PRESENT)}
    return {name: given.get(name, x) for name, x in empty.items()}
