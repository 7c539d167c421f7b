"""A safetensors file with a format name, a version and a checksum."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hrn.errors import HrnError
from hrn.files import replacing


@dataclass(frozen=True)
class TensorFormat:
    name: str
    version: int
    """What is written. Earlier versions are read too, and later ones refused."""
    holds: str
    """What messages call the content."""
    fix: str
    """What to do about a file that holds something else."""
    sealed_since: int
    """The first version whose checksum covers the header too."""
    checked_since: int = 1
    """The first version whose files all have a checksum."""

    def write(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {"format": self.name, "format_version": str(self.version)} | metadata
        metadata["checksum"] = _checksum(tensors, metadata)
        with replacing(path) as partial:
            partial.write_bytes(save(tensors, metadata))

    @contextmanager
    def reading(self, path: Path) -> Iterator[tuple[dict[str, Tensor], dict[str, str]]]:
        """Yield the tensors and the metadata. If the block cannot use them, the file is damaged."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = self._version(path, metadata)
                # Copies, since mapped tensors would change with the file.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if version >= self.checked_since or "checksum" in metadata:
                stored, header = metadata.pop("checksum"), version >= self.sealed_since
                if stored != _checksum(tensors, metadata if header else None):
                    raise ValueError("its checksum does not match")
            yield tensors, metadata
        except (
            SafetensorError,
            LookupError,
            ValueError,
            TypeError,
            RuntimeError,
            AssertionError,
        ) as error:
            raise HrnError(
                f"{path} is damaged or is no {self.holds} ({error}). Copy it again, or train anew."
            ) from error

    def _version(self, path: Path, metadata: dict[str, str]) -> int:
        if metadata.get("format") != self.name:
            raise HrnError(f"{path} is no {self.holds} that hrn wrote. {self.fix}")
        if (version := int(metadata["format_version"])) > self.version:
            raise HrnError(
                f"{path} has format version {version}, and this hrn reads up to version "
                f"{self.version}. Upgrade hrn to open it."
            )
        return version


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> str:
    """CRC-32 of the header, if `metadata` is given, and then of the tensors in order of name."""
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    checksum = (
        zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode()) if metadata else 0
    )
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().reshape(-1).data, checksum)
    return f"{checksum:08x}"
