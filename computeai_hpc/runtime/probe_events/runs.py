"""Tell which of a job's programs train several models, of which no checkpoint says whose it is."""

from computeai_hpc.runtime.probe_events.events import Another, Event, Fit, Option, ProbedProcess, RoundName, Save


class Runs:
    """Follows how often, and with how many models, each of a job's programs has run."""

    def __init__(self) -> None:
        self._repeated: set[str] = set()  # These were run several times with the same words.
        self._with_several_models: set[str] = set()
        self._first_saves: dict[tuple[int, str], dict[ProbedProcess, str]] = {}
        self._first_fits: dict[tuple[int, str], ProbedProcess] = {}

    def is_repeated(self, program: str) -> bool:
        """Return whether a program has trained several times with the same arguments."""
        return _words(program) in self._repeated

    def has_several_models(self, program: str) -> bool:
        return self.is_repeated(program) or program in self._with_several_models

    def add(self, process: ProbedProcess, event: Event) -> None:
        """Take in one event."""
        match event:
            case Another():
                self._with_several_models.add(event.program)
            case Option(program=program) | Fit(program=program) if program != _words(program):
                self._repeated.add(_words(program))
            case Fit() if event.is_saved:
                first = self._first_fits.setdefault((process.attempt, event.program), process)
                if first != process:
                    self._repeated.add(event.program)
            case Save(round=RoundName(program=program)) if "optimizer" in event.holds and process.is_first_rank:
                self._add_save(process, program, event.path)

    def _add_save(self, process: ProbedProcess, program: str, path: str) -> None:
        """Notice runs of one program side by side. Workers that it spawns all save to one path."""
        paths = self._first_saves.setdefault((process.attempt, program), {})
        paths.setdefault(process, path)
        if len(set(paths.values())) > 1:
            self._with_several_models.add(program)


def _words(program: str) -> str:
    """Drop the count that the probe adds to the name of a program's later runs."""
    return program.partition("+")[0]
