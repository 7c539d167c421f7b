"""Time and peak memory to read large exports, from the file to each sample's node.

The tables have 200 columns, filled as the real ones are. The photos do not exist: looking at
them is the next step, and costs the same for any input.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rich.console import Console

from hrn.data.read import read_listing

COLUMNS = 200
RANKS = ["class", "order", "family", "genus", "species"]


def lineage(row: int) -> list[str]:
    """One of 5,000 species. A fifth of the rows stop at the genus."""
    leaf = row * 7 % 5_000
    genus = f"Genus{leaf // 5}"
    species = f"{genus} species{leaf}" if row // 5_000 % 5 else ""
    return [f"Class{leaf // 1_000}", f"Order{leaf // 100}", f"Family{leaf // 25}", genus, species]


def write(path: Path, header: list[str], rows: Iterable[list[str]], *fillers: str) -> Path:
    """A table, whose other columns up to `COLUMNS` hold the `fillers` in turn."""
    delimiter = "," if path.suffix == ".csv" else "\t"
    others = range(COLUMNS - len(header)) if fillers else ()
    rest = "".join(delimiter + fillers[at % len(fillers)] for at in others)
    with path.open("w") as file:
        file.write(delimiter.join([*header, *(f"other_{at}" for at in others)]) + "\n")
        file.writelines(f"{delimiter.join(row)}{rest}\n" for row in rows)
    return path


def table(folder: Path, count: int) -> Path:
    """No program's export, so hrn must work out which columns are levels."""
    rows = ([f"{n // 1_000}/{n}.jpg", str(n // 3), *lineage(n)] for n in range(count))
    header = ["image", "observation_id", *RANKS]
    return write(folder / "table.csv", header, rows, "", "false", "0.53", "2024-05-01", "17")


def inaturalist(folder: Path, count: int) -> Path:
    header = ["id", "image_url", "image", "place_guess", *(f"taxon_{r}_name" for r in RANKS)]
    rows = (
        [str(n), f"https://example.org/{n}/medium.jpg", f"{n}.jpg", '"Oslo, Norway"', *lineage(n)]
        for n in range(count)
    )
    return write(folder / "observations.csv", header, rows, "", "false", "", "2024-05-01")


def gbif(folder: Path, count: int) -> Path:
    """Every third occurrence has a second photo."""
    numbers = [*range(count), *range(0, count, 3)]
    media = ([str(n), "StillImage", f"{at}.jpg"] for at, n in enumerate(numbers))
    write(folder / "multimedia.txt", ["gbifID", "type", "identifier"], media)
    rows = ([str(n), *lineage(n)] for n in range(count))
    return write(folder / "occurrence.txt", ["gbifID", *RANKS], rows, "", "", "HUMAN_OBSERVATION")


def ecotaxa(folder: Path, count: int) -> Path:
    names = ("status", "hierarchy")
    header = ["img_file_name", "object_id", *(f"object_annotation_{name}" for name in names)]
    rows = (
        [f'"{n}.jpg"', f'"{n}"', '"validated"', f'"{">".join(filter(None, lineage(n)))}"']
        for n in range(count)
    )
    return write(folder / "ecotaxa.tsv", header, rows, "120.0", "0.53", "1734.25")


def camtrap_dp(folder: Path, count: int) -> Path:
    """Events of five frames, in the format's own few columns."""

    def when(n: int) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(n))

    media = ([f"m{n}", f"d{n // 5_000}", when(n), f"{n}.jpg"] for n in range(count))
    write(folder / "media.csv", ["mediaID", "deploymentID", "timestamp", "filePath"], media)
    header = "deploymentID eventID eventStart eventEnd observationType scientificName"
    rows = (
        [f"d{n // 5_000}", f"e{n}", when(n), when(n + 4), "animal", lineage(n)[-1]]
        for n in range(0, count, 5)
    )
    return write(folder / "observations.csv", header.split(), rows)


def coco(folder: Path, count: int) -> Path:
    size, box = {"width": 2048, "height": 1536}, [20.5, 30.5, 400, 300]
    document = {
        "categories": [{"id": n, "name": f"Species {n}"} for n in range(5_000)],
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "seq_id": n // 3} | size for n in range(count)
        ],
        "annotations": [
            {"image_id": n, "category_id": n % 5_000, "bbox": box} for n in range(count)
        ],
    }
    (path := folder / "coco.json").write_text(json.dumps(document))
    return path


def read(path: Path) -> str:
    start = time.perf_counter()
    listing = read_listing(path)
    nodes = listing.nodes_in(listing.labels.build_tree(str(path)))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"{path.stat().st_size / 1e6:,.0f} MB, {len(nodes):,} samples: {seconds:.0f} s "
        f"({time.process_time():.0f} s of CPU), {peak / 1e6:.1f} GB"
    )


def main() -> None:
    writers = {
        writer.__name__: writer for writer in (table, inaturalist, gbif, ecotaxa, camtrap_dp, coco)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", choices=list(writers))
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    for name in options.formats or writers:
        # A process for each step, so that the peak is the reading's alone.
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
        ):
            path = pool.submit(writers[name], Path(folder), options.rows).result()
            Console().out(f"{name}: {pool.submit(read, path).result()}", highlight=False)


if __name__ == "__main__":
    main()
