"""What a conversion did, and what it could not carry."""

from collections import Counter
from dataclasses import dataclass, field

from collector._args import counted
from collector.sources.source import Episode


@dataclass(frozen=True)
class SourceReport:
    """One source: the format that it was read as, and the shift that aligned its rows."""

    name: str
    format: str
    shift: str
    notes: list[str]


@dataclass(frozen=True)
class ConversionReport:
    """`str()` of it is what the command prints.

    `episodes`, `steps` and `endings` count what was selected, each id once. Of those, `present`
    were in the target already. `notes` has all that was dropped or made up, source by source.
    """

    sources: list[SourceReport]
    target: str
    format: str
    episodes: int
    steps: int
    endings: dict[str, int]
    present: int
    target_notes: list[str]
    dry_run: bool

    @property
    def notes(self) -> list[str]:
        return [note for source in self.sources for note in source.notes] + self.target_notes

    def __str__(self) -> str:
        lines = []
        for source in self.sources:
            lines += [f"Source: {source.name}", f"  Format: {source.format}"]
            lines += [f"  Shift: {source.shift}", *(f"  - {note}" for note in source.notes)]
        lines += [f"Target: {self.target}", f"  Format: {self.format}"]
        lines += [f"  - {note}" for note in self.target_notes]
        endings = ", ".join(f"{count:,} {name}" for name, count in self.endings.items())
        verb = "Would convert" if self.dry_run else "Converted"
        last = f"{verb} {counted(self.episodes, 'episode')} and {counted(self.steps, 'step')}"
        last += f" ({endings})" if endings else ""
        last += f"; the target had {self.present:,} of them already" if self.present else ""
        return "\n".join([*lines, f"{last}."])


@dataclass
class Tally:
    """The counts of one source, or of a share of it."""

    steps: int = 0
    endings: Counter[str] = field(default_factory=Counter)
    #: Episodes by why they were not written: present, repeated, unselected or empty.
    passed: Counter[str] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)

    def count(self, episode: Episode) -> None:
        terminated, truncated = episode.ending
        if terminated or truncated:
            ending = "terminated" if terminated else "truncated"
        else:
            ending = "ending unknown" if None in episode.ending else "cut short"
        self.endings[ending] += 1
        self.steps += episode.steps
        self.notes.update(dict.fromkeys(episode.notes))

    def add(self, other: "Tally") -> None:
        self.steps += other.steps
        self.endings += other.endings
        self.passed += other.passed
        self.notes |= other.notes

    def remarks(self) -> list[str]:
        counts = self.passed + Counter(unknown=self.endings["ending unknown"])
        counts["cut"] = self.endings["cut short"]
        texts = {
            "unknown": "The source does not say why {} ended: terminated and truncated are None.",
            "cut": "Kept as cut short: {} that did not finish.",
            "empty": "Not carried: {} without a step.",
            "unselected": "Not selected: {}.",
            "repeated": "Counted once: {} that an earlier source has too.",
        }
        found = [
            text.format(counted(counts[k], "episode")) for k, text in texts.items() if counts[k]
        ]
        return [*self.notes, *found]
