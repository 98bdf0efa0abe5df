"""`chartfuse download`: a study's pretrained models, for a machine without a network."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import get_args

from chartfuse.engines.agent_settings import AGENT_NAMES
from chartfuse.engines.hub import copy_to_mirror
from chartfuse.engines.settings import Role
from chartfuse.methods.saving import is_model, read_model
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log
from chartfuse.runtime.settings import Overrides, apply_overrides
from chartfuse.study.study_file import Study, StudySource


def download(
    source: StudySource,
    out: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
) -> dict[str, Path]:
    """Copy the hub models that `source` needs into the directory `out`.

    `source` is a study or the directory of a saved model, and `overrides` sets study keys. No
    patient data is read. The result maps each model's name to its directory. If the environment
    variable CHARTFUSE_MODELS is set to `out`, models are loaded from there and no download is
    attempted.
    """
    if not isinstance(source, Mapping) and is_model(Path(source)):
        names = [*_list_pinned_models(Path(source))]
        is_trusted = (
            apply_overrides({}, overrides).get("models", {}).get("trust_remote_code") is True
        )
    else:
        study = Study.read(source, overrides)
        names, is_trusted = [*_list_study_models(study)], study.models.trust_remote_code
    directories, errors = {}, []
    for name in dict.fromkeys(names):
        if Path(name).expanduser().is_dir():
            log.warning("%s is a local directory, and is not copied. Transfer it separately.", name)
            continue
        try:
            directories[name] = copy_to_mirror(Path(out), name, trusted=is_trusted)
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError("\n".join([*errors, *[f"The others are in {out}."] * bool(directories)]))
    return directories


def _list_study_models(study: Study) -> Iterator[str]:
    """Yield the models of every method, so that the methods can be chosen later."""
    data = study.data
    has_images = data.images or data.image or (data.format == "mimic-iv" and data.images is None)
    is_served = study.models.engine == "openai"
    unused_roles = ["vision"] * (not has_images) + ["llm"] * is_served
    names = [
        study.models.get_model_name(role, study.task.language)
        for role in get_args(Role)
        if role not in unused_roles
    ]
    names += [study.agents.get_agent(agent).model for agent in AGENT_NAMES if not is_served]
    return filter(None, names)


def _list_pinned_models(directory: Path) -> Iterator[str]:
    content = read_model(directory)
    questions = content.get("input_schema", {}).get("questions", {}).values()
    for pin in (*content["models"].values(), *(question["model"] for question in questions)):
        if Path(pin["name"]).is_absolute():
            yield pin["name"]
        elif not pin["revision"].startswith("served:"):
            yield "{name}@{revision}".format(**pin)
