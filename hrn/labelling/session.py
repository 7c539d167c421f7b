"""A labeller that keeps up in the background, so that a person never waits for it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event, Lock, Thread
from time import monotonic
from typing import TYPE_CHECKING, Self

from hrn import progress
from hrn.errors import HrnError
from hrn.labelling.journal import read_note
from hrn.labelling.labeller import Labeller
from hrn.runs import Run

if TYPE_CHECKING:
    from hrn.inference.classifier import Classifier

_FIT_SECONDS = 0.05
_SAVE_SECONDS = 1.0
_RETRY_SECONDS = 5.0


class _Stopped(KeyboardInterrupt):
    """Ends training as Ctrl+C would, so that its run can be resumed."""


@dataclass(frozen=True)
class Training:
    state: str = "idle"
    """`idle`, `running`, `done` or `failed`."""
    task: str = ""
    share: float = 0
    """How much of `task` is done."""
    error: str = ""
    folder: Path | None = None
    """The last finished run."""


class Session:
    """While it is entered, threads embed the photos, refit the model and rewrite the table."""

    def __init__(self, labeller: Labeller) -> None:
        self.labeller = labeller
        self.failures: dict[str, str] = {}
        """What went wrong in each thread, until its next attempt succeeds."""
        folder = read_note(labeller.journal.path, "run")
        trained = folder and Run(Path(folder)).is_finished
        self.training = Training("done", folder=Path(folder)) if trained else Training()
        self._classifier: Classifier | None = None
        self._threads: list[Thread] = []
        self._stopping, self._starting = Event(), Lock()

    def __enter__(self) -> Self:
        self._repeat("Looking at the photos", self._embed, _SAVE_SECONDS)
        self._repeat("Reading the names", self.labeller.read_names, _SAVE_SECONDS)
        self._repeat("Learning", self.labeller.fit, _FIT_SECONDS, rest=0)
        self._repeat("Measuring the accuracy", self.labeller.evaluate, _SAVE_SECONDS)
        self._repeat("Writing the table", self.labeller.save, _SAVE_SECONDS)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self.labeller.save()
        for thread in self._threads:
            thread.join()

    @property
    def answers(self) -> Path:
        """The trained model's answer for every photo."""
        return self.run.folder / "answers.csv"

    @property
    def run(self) -> Run:
        if self.training.folder is None:
            raise HrnError("Train a model first.")
        return Run(self.training.folder)

    @property
    def classifier(self) -> "Classifier":
        from hrn.inference.classifier import load

        if self._classifier is None:
            self._classifier = load(self.run.folder, self.labeller.settings.get("device"))
        return self._classifier

    def train(self) -> None:
        """Start training, unless it is under way."""
        with self._starting:
            if self.training.state != "running":
                self.training = Training("running", "Getting ready", folder=self.training.folder)
                self._start(self._train)

    def _train(self) -> None:
        try:
            while self.labeller.waiting and not self.failures:
                share = 1 - self.labeller.waiting / len(self.labeller.checks.shuffled)
                self._report("Looking at the photos", share)
                self._stopping.wait(_SAVE_SECONDS)
            with progress.listening(self._task):
                classifier = self.labeller.train()
                assert classifier.run is not None
                folder = classifier.run.folder
                self._report("Answering every photo", 1)
                classifier.predict(self.labeller.job.for_predict(), out=folder / "answers.csv")
            self.labeller.journal.write_note("run", str(folder))
            self._classifier, self.training = classifier, Training("done", folder=folder)
        except _Stopped:
            pass
        except Exception as error:
            self.training = replace(self.training, state="failed", error=_explained(error))

    @contextmanager
    def _task(self, description: str, total: int | None) -> Iterator[progress.Advance]:
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            self._report(description, done / total if total else 0)

        advance(0)
        yield advance

    def _report(self, task: str, share: float) -> None:
        if self._stopping.is_set():
            raise _Stopped
        self.training = replace(self.training, task=task, share=share)

    def _embed(self) -> None:
        if self.labeller.waiting:
            with closing(self.labeller.embed()) as rows:
                for _ in rows:
                    self.failures.pop("Looking at the photos", None)
                    if self._stopping.is_set():
                        return
                    self.labeller.project()
        self.labeller.project()

    def _repeat(self, name: str, work: Callable[[], object], pause: float, rest: int = 5) -> None:
        """Between its turns, `work` waits for `pause` seconds plus `rest` times its last one."""

        def loop() -> None:
            while not self._stopping.is_set():
                start = monotonic()
                try:
                    work()
                    self.failures.pop(name, None)
                except Exception as error:
                    self.failures[name] = _explained(error, logged=name not in self.failures)
                wait = pause + rest * (monotonic() - start)
                self._stopping.wait(_RETRY_SECONDS if name in self.failures else wait)

        self._start(loop)

    def _start(self, work: Callable[[], None]) -> None:
        self._threads.append(Thread(target=work, daemon=True))
        self._threads[-1].start()


def _explained(error: Exception, logged: bool = True) -> str:
    """The message for the page. A fault in hrn itself also leaves its traceback in the log."""
    if isinstance(error, HrnError | OSError):
        return str(error)
    if logged:
        progress.log.error("Unexpected error", exc_info=error)
    return f"{type(error).__name__}: {error}"
