"""open_clip models: the image tower as a timm model, and the text tower's embeddings of names.

Only the tensors of the tower that is asked for are read.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional as F

from hrn import devices, progress
from hrn.encoders.store import FeatureStore
from hrn.errors import HrnError
from hrn.images.digests import digest

_CONFIG, _WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
_TEXTS_AT_ONCE = 32


def published_file(name: str, file: str) -> Path:
    """A file of the model `hf-hub:OWNER/NAME` or `local-dir:FOLDER`, downloaded on first use."""
    source, _, place = _located(name).partition(":")
    if source == "local-dir":
        return Path(place) / file
    repository, _, revision = place.partition("@")
    try:
        return Path(
            hf_hub_download(repository, file, revision=revision or None, local_files_only=True)
        )
    except FileNotFoundError:
        return Path(hf_hub_download(repository, file, revision=revision or None))


def download(name: str) -> None:
    """Fetch a model's files, unless they are at hand."""
    for file in (_CONFIG, _WEIGHTS):
        published_file(name, file)


def is_clip(name: str) -> bool:
    """Whether `name` is an open_clip model, and not a timm one."""
    try:
        return ":" in _located(name) and published_file(name, _CONFIG).is_file()
    except (EntryNotFoundError, FileNotFoundError):
        return False


def architecture(name: str) -> tuple[str, dict[str, Any]]:
    """The timm architecture and arguments that build the image tower."""
    model = _config(name)["model_cfg"]
    vision = model["vision_cfg"]
    if "timm_model_name" in vision:
        pooling = {"global_pool": vision["timm_pool"]} if vision.get("timm_pool") else {}
        return vision["timm_model_name"], pooling | vision.get("timm_model_kwargs", {})
    if not isinstance(vision["layers"], int):
        raise HrnError(f"The image tower of '{name}' is a ResNet. Use timm's copy of it.")
    return "vit_base_patch16_clip_224", {
        "patch_size": vision["patch_size"],
        "embed_dim": vision["width"],
        "depth": vision["layers"],
        "num_heads": vision["width"] // vision.get("head_width", 64),
        "mlp_ratio": vision.get("mlp_ratio", 4.0),
        "act_layer": "quick_gelu" if model.get("quick_gelu") else "gelu",
    }


def image_size(name: str) -> int:
    return int(np.max(_config(name)["model_cfg"]["vision_cfg"]["image_size"]))


def image_tower(name: str, kind: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The tower without its projection, and the `mean` and `std` of its pixels."""
    model = timm.create_model(kind, **arguments)
    weights = _tensors(name, "visual.")
    if isinstance(model, timm.models.VisionTransformer):
        weights = timm.models.vision_transformer.checkpoint_filter_fn(weights, model)
    weights = {key.removeprefix("visual.trunk."): tensor for key, tensor in weights.items()}
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    usual = {"mean": timm.data.OPENAI_CLIP_MEAN, "std": timm.data.OPENAI_CLIP_STD}
    return model, usual | _config(name).get("preprocess_cfg", {})


def projection(name: str, width: int) -> Tensor:
    """[width, D] from the image tower's features to the texts' space."""
    for key, matrix in _tensors(name, ("visual.proj", "visual.head.proj.weight")).items():
        matrix = matrix.T if key.endswith("weight") else matrix
        return F.pad(matrix, (0, 0, 0, width - len(matrix)))
    return torch.eye(width)


def embed_texts(name: str, texts: Sequence[str], device: torch.device) -> Tensor:
    """[T, D] unit vectors on the CPU. The tower is loaded only if the store lacks some."""
    status, store = published_file(name, _WEIGHTS).stat(), FeatureStore()
    keys = [
        digest(f"{name} {status.st_size} {status.st_mtime_ns} {text}".encode()) for text in texts
    ]
    vectors, tower = [], cache(lambda: _text_tower(name, device))
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    for start in progress.track(starts, "Reading the names", len(starts)):
        some = dict(zip(keys[start:], texts[start : start + _TEXTS_AT_ONCE], strict=False))
        found = store.get(list(some))
        if missing := [key for key in some if key not in found]:
            tokenizer, encoder = tower()
            with torch.no_grad(), devices.autocast(device):
                fresh = encoder(tokenizer([some[key] for key in missing]).to(device)).float()
            found |= dict(zip(missing, fresh.cpu().numpy(), strict=True))
            store.put({key: found[key] for key in missing})
        vectors += [found[key] for key in keys[start : start + _TEXTS_AT_ONCE]]
    return F.normalize(torch.from_numpy(np.stack(vectors)), dim=1)


def _text_tower(name: str, device: torch.device) -> tuple[Any, Any]:
    import open_clip

    settings = _config(name)["model_cfg"]
    with torch.device("meta"):  # most of its weights are an embedding table that is barely read
        tower = open_clip.CustomTextCLIP(
            **{k: v for k, v in settings.items() if k != "custom_text"}
        ).text
    weights = open_clip.model.convert_to_custom_text_state_dict(_tensors(name, ""))
    own = {key: weights[f"text.{key}"] for key in tower.state_dict()}
    tower.load_state_dict(own, assign=True)
    if getattr(tower, "attn_mask", None) is not None:
        tower.attn_mask = tower.build_causal_mask()
    return _tokenizer(name), tower.eval().to(device)


def _tokenizer(name: str) -> Callable[[list[str]], Tensor]:
    """open_clip's, except that a published `tokenizer.json` is read without transformers."""
    import open_clip
    from tokenizers import Padding, Tokenizer, Truncation

    text = _config(name)["model_cfg"]["text_cfg"]
    if "hf_tokenizer_name" not in text:
        return open_clip.get_tokenizer(_located(name))
    tokenizer = Tokenizer.from_file(str(published_file(name, "tokenizer.json"))).compile()
    pad = json.loads(published_file(name, "tokenizer_config.json").read_bytes())["pad_token"]
    length = text.get("context_length", open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH)
    padding = Padding(pad_id=tokenizer.get_vocab()[pad], length=length)
    encode = partial(tokenizer.encode, padding=padding, truncation=Truncation(length))
    cleaning = text.get("tokenizer_kwargs", {}).get("clean", "whitespace")
    clean = open_clip.tokenizer.get_clean_fn(cleaning)
    return lambda texts: torch.tensor([encode(clean(one)).ids for one in texts])


@cache
def _located(name: str) -> str:
    """`name`, with open_clip's `MODEL` or `MODEL.TAG` replaced by its place on the hub."""
    if ":" in name or timm.is_model(name):
        return name
    import open_clip

    model, _, tag = name.partition(".")
    tags = [tag] if tag else [tag for known, tag in open_clip.list_pretrained() if known == model]
    places = (open_clip.get_pretrained_cfg(model, tag).get("hf_hub") for tag in tags)
    return next((f"hf-hub:{place.rstrip('/')}" for place in places if place), name)


def _config(name: str) -> dict[str, Any]:
    return json.loads(published_file(name, _CONFIG).read_bytes())


def _tensors(name: str, prefix: str | tuple[str, ...]) -> dict[str, Tensor]:
    """The memory-mapped tensors whose keys start with `prefix`."""
    with safe_open(published_file(name, _WEIGHTS), "pt") as file:
        keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118
        return {key: file.get_tensor(key).float() for key in keys}
