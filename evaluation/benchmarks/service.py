"""`hrn serve` under load, on loopback: lost requests, memory, and its rate against `predict`'s."""

import argparse
import asyncio
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from threading import Thread

import httpx
import psutil

import hrn
from hrn.images.finding import find_photos

from .common import show


def predict_rate(model: str, paths: list[Path], seconds: float) -> tuple[float, float]:
    """Photos a second, and a second of CPU time, after a warm-up and without the feature store."""
    classifier, count = hrn.load(model), 0
    classifier.encoder = replace(classifier.encoder, cached=False)
    classifier.predict(paths[:16])
    start, used = time.perf_counter(), time.process_time()
    while time.perf_counter() - start < seconds:
        count += len(classifier.predict(list(islice(cycle(paths), 256))))
    return count / (time.perf_counter() - start), count / (time.process_time() - used)


async def load(url: str, paths: list[Path], clients: int, seconds: float) -> Counter[bool]:
    """How many requests got their own photo's row, and how many did not. None is tried again."""
    uploads, outcomes = cycle([path.read_bytes() for path in paths]), Counter[bool]()
    end = time.perf_counter() + seconds

    async def caller(number: int) -> None:
        async with httpx.AsyncClient(timeout=300, trust_env=False, verify=False) as client:
            while time.perf_counter() < end:
                name = f"{number}-{outcomes.total()}"
                try:
                    reply = await client.post(url, files={"photos": (name, next(uploads))})
                    (row,) = reply.raise_for_status().json()
                    outcomes[row["image"] == name and not row["error"]] += 1
                except httpx.HTTPError:
                    outcomes[False] += 1

    await asyncio.gather(*map(caller, range(clients)))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run or an exported model")
    parser.add_argument("photos", help="a folder")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    asked = parser.parse_args()
    paths = [Path(photo.name) for photo in islice(find_photos(asked.photos), 512)]
    rate, per_core = predict_rate(asked.model, paths, asked.seconds / 5)
    command = [sys.executable, "-m", "hrn_cli", "serve", "--model", asked.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            said = (re.search(r"Serving at (\S+)", line) for line in server.stderr)
            url, process = next(filter(None, said))[1] + "predict", psutil.Process(server.pid)
            Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            asyncio.run(load(url, paths, asked.clients, asked.seconds / 20))
            before, used = process.memory_info().rss, sum(process.cpu_times()[:2])
            start = time.perf_counter()
            outcomes = asyncio.run(load(url, paths, asked.clients, asked.seconds))
            served = outcomes[True] / (time.perf_counter() - start)
            after, used = process.memory_info().rss, sum(process.cpu_times()[:2]) - used
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait()
    figures = {
        "requests": outcomes.total(),
        "lost": outcomes[False],
        "photos/s": served,
        "% of predict's": 100 * served / rate,
        "the same per CPU second": 100 * outcomes[True] / used / per_core,
        "MB before": before / 2**20,
        "MB after": after / 2**20,
        "exit status": server.returncode,
    }
    show([{"clients": asked.clients} | figures], by=["clients"])


if __name__ == "__main__":
    main()
