"""Reading and validating the study file, alone or for a saved model to score."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import Field, field_validator

from chartfuse.agents.tasks import apply_ready_task
from chartfuse.cohort import Cohort
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.engines.agent_settings import AGENT_NAMES, AgentSettings
from chartfuse.engines.settings import CONNECTION_KEYS, ModelSettings, Role
from chartfuse.evaluation.splits import ValidationSettings
from chartfuse.labels.targets import Label
from chartfuse.labels.task import Task
from chartfuse.methods import registry
from chartfuse.methods.model import Model
from chartfuse.readers import DataSettings, read_cohort
from chartfuse.readers.builder.scoring import read_study_for_scoring
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError, suggest_name
from chartfuse.runtime.settings import Overrides, Settings, apply_overrides

_DEFAULT_METHODS = ("structured", "text-ngrams", "image", "auto", "moma")
_PROMPT_SUFFIXES = (".txt", ".md")

StudySource = str | os.PathLike[str] | Mapping[str, Any]
"""A study file, a directory with study.toml, or its tables as a mapping that may hold frames."""


class RunSettings(Settings):
    """The `[run]` table: which methods run, and where."""

    methods: tuple[str, ...] | None = None
    """The methods to run. The default is one baseline for each modality that is present, then
    `auto` and `moma`. The name `all` stands for every method whose inputs the cohort has."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """The random seed of the folds, the samples and every fit."""
    primary: str | None = None
    """The method that the study is about. The report marks its comparison with the baseline."""
    baseline: str | None = None
    """The method that the others are compared with."""
    cache: str | None = None
    """A cache directory that several studies can share. The default is `cache` in the output
    directory."""
    ray: str | None = None
    """The address of a Ray cluster's head node, as HOST:PORT. The command must run on one of the
    cluster's machines."""

    @field_validator("ray")
    @classmethod
    def _check_ray_address(cls, address: str | None) -> str | None:
        if address is not None and not re.fullmatch(r"[\w.:\[\]-]+:\d{1,5}", address):
            raise ValueError("write the address of the cluster's head as HOST:PORT.")
        return address

    @field_validator("methods", mode="before")
    @classmethod
    def _split_method_names(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class StudyTables(Settings):
    """The tables of a study file, as they are written."""

    synthetic: bool = False
    """Whether the data is synthetic. If so, the report says so."""
    data: DataSettings
    task: Task = Task()
    validation: ValidationSettings = ValidationSettings()
    models: ModelSettings = ModelSettings()
    agents: AgentSettings = AgentSettings()
    run: RunSettings = RunSettings()
    methods: dict[str, dict[str, Any]] = {}  # noqa: RUF012  (pydantic copies defaults)
    """The settings of each method. A table with a `method` key defines a variant of that method
    under a new name."""


class Study(StudyTables, defer_build=True):
    """A validated study, with its local models and prompt files resolved."""

    directory: Path
    """The directory that relative paths start from."""
    files: tuple[Path, ...] = ()
    """The study file and its prompt files, which no command may overwrite."""
    input_schema: InputSchema | None = None
    """The schema of the saved model that is to score the study, if any."""

    @classmethod
    def read(cls, source: StudySource, overrides: Overrides | None = None) -> Self:
        """Read and validate `source` with `overrides` applied.

        The paths in a file are relative to it, and those in a mapping to the working directory.
        """
        if isinstance(source, Mapping):
            content, source_name, directory = source, "the study", Path.cwd()
        else:
            file = Path(source, "study.toml") if Path(source).is_dir() else Path(source)
            content, source_name, directory = _read_toml(file), str(file), file.parent.resolve()
        tables = StudyTables.parse(apply_overrides(content, overrides), source_name)
        resolved_tables: dict[str, Any] = {
            "task": apply_ready_task(tables.task),
            "models": _resolve_local_models(tables.models, get_args(Role), directory),
            "agents": _resolve_agent_files(tables.agents, directory),
        }
        prompts = (tables.agents.get_agent(name).prompt for name in AGENT_NAMES)
        files = [directory / prompt for prompt in prompts if prompt and _is_prompt_file(prompt)]
        if not isinstance(source, Mapping):
            files.append(file.absolute())
        study = cls.model_construct(
            **dict(tables) | resolved_tables, directory=directory, files=tuple(files)
        )
        study._check_methods(source_name)
        return study

    def read_cohort(self, limit: int | None = None) -> Cohort:
        """Return the study's encounters, or a sample of `limit` of them."""
        if self.input_schema:
            cohort = read_study_for_scoring(self.data, self.directory, self.input_schema)
        else:
            cohort = read_cohort(self.data, self.directory)
        return cohort if limit is None else cohort.sample(limit, self.run.seed)

    def get_cache_directory(self, default: Path | None = None) -> Path | None:
        """Return the study's `run.cache`, or else `default`."""
        return self.directory / Path(self.run.cache).expanduser() if self.run.cache else default

    def create_run_context(self, default_cache: Path | None = None) -> RunContext:
        """Return a new run context, whose cache is `default_cache` unless the study names one."""
        cache = self.get_cache_directory(default_cache)
        return RunContext(self.models, self.agents, cache, one_model=True, ray=self.run.ray)

    def create_model(self, name: str, run_context: RunContext) -> Model:
        """Return an unfitted model of the method `name` that uses `run_context`."""
        return Model(name, self.methods.get(name, {}), run_context, self.run.seed)

    def list_method_names(self, cohort: Cohort, labels: Sequence[Label] = ()) -> list[str]:
        """Return the methods to run on `cohort`, cheapest first.

        A method that cannot predict `labels` raises `InputError`, unless "all" requested it.
        """
        requested = self.run.methods or ()
        default_names = () if requested else (*_DEFAULT_METHODS, *self.methods)
        if cohort.is_repeated and "moma" not in self.methods:  # It would write a text each time.
            default_names = tuple(name for name in default_names if name != "moma")
        run_context = self.create_run_context()

        def is_applicable(name: str) -> bool:
            model = self.create_model(name, run_context)
            is_refused = "all" in requested and model.list_unsupported_labels(labels)
            return not (is_refused or model.list_missing_inputs(cohort, self.task))

        applicable = [
            name
            for name in self._list_known_methods()
            if ("all" in requested or name in default_names) and is_applicable(name)
        ]
        names = dict.fromkeys([*applicable, *(name for name in requested if name != "all")])
        for name in names if labels else ():
            self.create_model(name, run_context).check_labels(labels)
        if not names:
            raise InputError(
                "The study gives a model nothing to read. Name features, text, notes, "
                "measurements or images under [data]."
            )
        return sorted(
            names, key=lambda name: registry.get_method(self._get_base_method(name)).cost.rank
        )

    def dump_settings(self) -> dict[str, Any]:
        """Return the tables as JSON values for the report, without `[data]`.

        The cohort's `layout` holds the part of `[data]` that is safe to show.
        """
        tables = ("task", "validation", "models", "agents", "run")
        private_keys = {"cache", "ray", *CONNECTION_KEYS}
        dumped = {
            name: getattr(self, name).model_dump(mode="json", exclude=private_keys)
            for name in tables
        }
        return dumped | {"methods": self.methods}

    def _get_base_method(self, name: str) -> str:
        return str(self.methods.get(name, {}).get("method", name))

    def _list_known_methods(self) -> list[str]:
        return [*registry.list_methods(), *self.methods]

    def _check_methods(self, source_name: str) -> None:
        for name in self.methods:
            if Path(name).name != name or name.startswith(".") or name == "all":
                raise InputError(
                    f"{source_name}: methods: {name!r} cannot name a method's directory. Rename it."
                )
            if (base := self._get_base_method(name)) not in registry.list_base_methods():
                raise InputError(
                    f"{source_name}: methods.{name}: there is no method {base!r}. "
                    f"{suggest_name(base, registry.list_methods())} "
                    'A variant under a new name needs a key such as method = "moma".'
                )
        names_by_key = {"primary": [self.run.primary], "baseline": [self.run.baseline]}
        for key, names in (names_by_key | {"methods": [*(self.run.methods or ())]}).items():
            for name in filter(None, names):
                comparators = self.task.comparators if key == "baseline" else ()
                if name not in ("all", *self._list_known_methods(), *comparators):
                    raise InputError(
                        f"{source_name}: run.{key}: there is no method {name!r}. "
                        + suggest_name(name, self._list_known_methods())
                    )


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(file, "study file"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not a study file in TOML: {error}. Correct that line, or write a new "
            "study with `chartfuse init`."
        ) from None


def _read_text(path: Path, kind: str) -> str:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"The {kind} {path} does not exist. Check its path.") from None
    except UnicodeError:
        raise InputError(f"The {kind} {path} is not UTF-8 text. Save it as UTF-8.") from None


def _resolve_local_models(table: Any, keys: Sequence[str], directory: Path) -> Any:
    names = {key: getattr(table, key) for key in keys}
    local_paths = {
        key: str(directory / name)
        for key, name in names.items()
        if name and (directory / name).is_dir()
    }
    return table.model_copy(update=local_paths)


def _is_prompt_file(prompt: str) -> bool:
    return prompt.endswith(_PROMPT_SUFFIXES) and "\n" not in prompt


def _resolve_agent_files(agents: AgentSettings, directory: Path) -> AgentSettings:
    changes = {}
    for name in AGENT_NAMES:
        agent = _resolve_local_models(agents.get_agent(name), ["model"], directory)
        if agent.prompt and _is_prompt_file(agent.prompt):
            agent = agent.model_copy(
                update={"prompt": _read_text(directory / agent.prompt, "prompt file").strip()}
            )
        changes[name] = agent
    return agents.model_copy(update=changes)
