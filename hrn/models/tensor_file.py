"""A safetensors file with a format name, a version and a checksum."""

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
    needs_checksum: bool = True
    """False for a format whose first files were written without one."""

    def write(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        marks = {"format": self.name, "format_version": str(self.version)}
        with replacing(path) as partial:
            partial.write_bytes(save(tensors, marks | metadata | {"checksum": _checksum(tensors)}))

    @contextmanager
    def reading(self, path: Path) -> Iterator[tuple[dict[str, Tensor], dict[str, str]]]:
        """Yield the tensors and the metadata. If the block cannot use them, the file is damaged."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                self._check(path, metadata)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checked = self.needs_checksum or "checksum" in metadata
            if checked and _checksum(tensors) != metadata["checksum"]:
                raise ValueError("its checksum does not match")
            yield tensors, metadata
        except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise HrnError(
                f"{path} is damaged or is no {self.holds} ({error}). Copy it again, or train anew."
            ) from error

    def _check(self, path: Path, metadata: dict[str, str]) -> None:
        if metadata.get("format") != self.name:
            raise HrnError(f"{path} is no {self.holds} that hrn wrote. {self.fix}")
        if (version := int(metadata["format_version"])) > self.version:
            raise HrnError(
                f"{path} has format version {version}, and this hrn reads up to version "
                f"{self.version}. Upgrade hrn to open it."
            )


def _checksum(tensors: dict[str, Tensor]) -> str:
    """safetensors checks a file's layout, but would not notice changed weights."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().reshape(-1).data, checksum)
    return f"{checksum:08x}"
