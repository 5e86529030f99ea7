"""The stored list of a study's runs, from which the report can also show the missing ones."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from tavae_dist.config.schema import StudyConfig
from tavae_dist.errors import check_format_version
from tavae_dist.files import hash_json, read_json, write_json
from tavae_dist.storage.records import RunRecord
from tavae_dist.storage.run_directory import RunDirectory

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StudyEntry:
    """One run of a study. The field names are stored as JSON keys."""

    configuration: str  # a key of `StudyConfig.configurations`
    source: str | None  # the value of data=, such as "ptb"; None for a user's own corpus
    data: str  # the corpus name, such as "ptb" or "ptb-modified"
    fingerprint: str  # the hash of the prepared corpus
    seed: int
    variant: str  # the hash of the config without the seed and the corpus
    folder: str  # the name of the run directory

    @classmethod
    def from_run(
        cls, record: RunRecord, directory: RunDirectory, configuration: str, source: str | None
    ) -> Self:
        return cls(
            configuration=configuration,
            source=source,
            data=record["data"],
            fingerprint=record["fingerprint"],
            seed=record["config"]["seed"],
            variant=record["variant"],
            folder=directory.path.name,
        )


@dataclass(frozen=True)
class StudyRecord:
    """A submitted study, stored as <output>/studies/<name>-<hash of settings>.json."""

    name: str
    settings: Mapping[str, str]  # the command-line overrides that affect run ids
    config: StudyConfig
    entries: Sequence[StudyEntry]
    missing_corpora: Mapping[
        str, str
    ]  # instructions for obtaining each missing corpus, by corpus name

    def save(self, output_directory: Path) -> None:
        """Write the record, merged with the stored one that has the same `name` and `settings`.

        Later submissions can thus add corpora, seeds or configurations. A stored entry is dropped
        if its configuration was removed or now has another `variant`: the config files were edited,
        so its run must not be averaged with the new ones.
        """
        path = output_directory / "studies" / f"{self.name}-{hash_json(self.settings)[:8]}.json"
        records = [self.load(path), self] if path.exists() else [self]
        current_variants = {
            (entry.configuration, entry.fingerprint): entry.variant for entry in self.entries
        }
        entries = {}
        missing_corpora: dict[str, str] = {}
        for record in records:
            missing_corpora.update(record.missing_corpora)
            for entry in record.entries:
                current_variant = current_variants.get((entry.configuration, entry.fingerprint))
                is_current = current_variant in (None, entry.variant)
                if is_current and entry.configuration in self.config.configurations:
                    entries[entry.configuration, entry.fingerprint, entry.seed] = asdict(entry)
        document = {
            "format": FORMAT_VERSION,
            "name": self.name,
            "settings": self.settings,
            "config": self.config.model_dump(mode="json"),
            "entries": list(entries.values()),
            "absent": missing_corpora,
        }
        write_json(path, document)

    @classmethod
    def load(cls, path: Path) -> Self:
        document = read_json(path)
        check_format_version(document["format"], FORMAT_VERSION, path)
        config = StudyConfig(**document["config"])
        entries = [StudyEntry(**entry) for entry in document["entries"]]
        return cls(document["name"], document["settings"], config, entries, document["absent"])

    @classmethod
    def load_all(cls, output_directory: Path) -> list[Self]:
        return [cls.load(path) for path in sorted(output_directory.glob("studies/*.json"))]
