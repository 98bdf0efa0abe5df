"""The commands. Each calls the Python API, which imports its heavy libraries on first use."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import chartfuse

StudyPath = Annotated[
    Path, Argument(metavar="STUDY", help="The study file, or a directory that holds study.toml.")
]
DataPath = Annotated[Path, Argument(metavar="DATA", help="A study file, or a single table.")]
ModelDirectory = Annotated[Path, Argument(metavar="MODEL", help="The directory of a saved model.")]
OutputDirectory = Annotated[Path, Option("--out", metavar="DIR", help="The directory to write to.")]
OutputFile = Annotated[Path, Option("--out", metavar="FILE", help="The file to write.")]
MethodNames = Annotated[
    str | None,
    Option(
        metavar="A,B",
        help="The methods to run, separated by commas, or all. `chartfuse methods` lists them.",
    ),
]
Limit = Annotated[
    int | None, Option(min=1, metavar="N", help="Use a seeded random sample of N encounters.")
]
OverrideOptions = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a study key, as in agents.max_tokens=64. The option can be repeated.",
    ),
]
Replace = Annotated[
    bool,
    Option(
        "--replace",
        help="Delete the results and models in the output directory, even those of another study.",
    ),
]
UnrelatedIds = Annotated[
    bool,
    Option(
        "--unrelated-ids",
        help="Declare that the study numbers its patients independently, so that an "
        "identifier which also occurs in the training data is a different patient.",
    ),
]
AssumeYes = Annotated[
    bool, Option("--yes", "-y", help="Do not ask for confirmation before a run of over an hour.")
]

entity_commands = typer.Typer(
    help="Train an entity tagger on BRAT files, or tag notes with one.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

commands = typer.Typer()


@entity_commands.command()
def train(
    annotations: Annotated[
        Path, Argument(metavar="BRAT", help="A directory of NAME.txt and NAME.ann files.")
    ],
    out: OutputDirectory,
    encoder: Annotated[
        str | None,
        Option(help="The encoder's hub name or local directory. The default is the preset's."),
    ] = None,
    preset: Annotated[
        str | None,
        Option(help="One of standard, small and tiny. The default depends on this machine."),
    ] = None,
    language: Annotated[
        Literal["en", "fr"],
        Option(help="The language of the documents, which selects the preset's encoder."),
    ] = "en",
    types: Annotated[
        str | None, Option(metavar="A,B", help="The entity types to learn. The default is all.")
    ] = None,
    epochs: Annotated[
        int, Option(min=1, help="The maximum number of passes over the documents.")
    ] = 8,
    learning_rate: Annotated[
        float | None,
        Option(min=0, help="The learning rate. The default depends on the encoder's width."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="The seed of the split and of the training.")] = 0,
) -> None:
    """Train a tagger, and score it on documents that are held out from training."""
    from rich.console import Console

    from chartfuse.engines.settings import ModelSettings
    from chartfuse.entities.corpus import read_corpus
    from chartfuse.entities.scores import format_score_table
    from chartfuse.run_context import RunContext
    from chartfuse.study.commands.entities import train_tagger
    from chartfuse.study.overwrite_check import check_unused

    check_unused(out)
    settings = {"encoder": encoder} | ({"preset": preset} if preset else {})
    models = ModelSettings.parse(settings, "entities train")
    entity_types = [name.strip() for name in types.split(",")] if types else None
    corpus = read_corpus(annotations, entity_types)
    files = RunContext(models).model_pool.get_files("encoder", language)
    scores = train_tagger(
        *corpus, files, out, epochs=epochs, learning_rate=learning_rate, seed=seed
    )
    Console().print(format_score_table(scores))
    typer.echo(f"The tagger is in {out}. Use it as models.tagger.")


@entity_commands.command()
def tag(
    tagger: Annotated[str, Argument(metavar="TAGGER", help="The tagger's directory or hub name.")],
    notes: Annotated[
        Path,
        Argument(metavar="NOTES", help="A study file, a .txt file or a directory of .txt files."),
    ],
    out: OutputDirectory,
    limit: Limit = None,
    overrides: OverrideOptions = None,
) -> None:
    """Tag notes, and write them with their mentions as BRAT files.

    You can review the files, or use them as data.entities.
    """
    from chartfuse.study.commands.entities import tag_to_brat

    note_count, mention_count = tag_to_brat(tagger, notes, out, limit, overrides)
    typer.echo(f"Found {mention_count:,} mentions in {note_count:,} notes. They are in {out}.")


@commands.command()
def demo(
    out: OutputDirectory = Path("chartfuse-demo"),
    methods: MethodNames = None,
    overrides: OverrideOptions = None,
    replace: Replace = False,
) -> None:
    """Write a small synthetic study, and run it with the tiny models."""
    from chartfuse.study.commands.demo import write_demo

    study = write_demo(out)
    typer.echo(f"Wrote {study}. Its data is synthetic: no patient in it is real.")
    _print_results(chartfuse.run(study, out, methods=methods, overrides=overrides, replace=replace))


@commands.command()
def init(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="A table, a directory of tables, or a MIMIC-IV, OMOP, MEDS or FHIR source.",
        ),
    ],
    labels: Annotated[
        list[str],
        Option(
            "--label",
            metavar="COL",
            help="The column to predict. Repeat the option for several labels. With a standard "
            "source, it can also be death_in_hospital, death_90d or readmission_30d, with any "
            "number of days.",
        ),
    ],
    out: OutputFile = Path("study.toml"),
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    overrides: OverrideOptions = None,
) -> None:
    """Write a study file for your data.

    The command infers the role of each table and column, and explains each choice in a comment.
    """
    path = chartfuse.init(data, labels, out, overrides=overrides, force=force)
    typer.echo(path.read_text(encoding="utf-8"))
    typer.echo(f"Wrote {path}. Next: chartfuse check {shlex.quote(str(path))}")


@commands.command()
def check(
    study: StudyPath,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of text.")] = False,
    limit: Limit = None,
    overrides: OverrideOptions = None,
) -> None:
    """Check a study's data without fitting a model.

    The command prints the cohort flow, the labels, the inputs, suspected leaks and the expected
    run time.
    """
    overview = chartfuse.check(study, limit=limit, overrides=overrides)
    typer.echo(json.dumps(overview.as_json(), indent=2) if as_json else overview)


@commands.command()
def run(
    study: StudyPath,
    out: OutputDirectory,
    methods: MethodNames = None,
    limit: Limit = None,
    overrides: OverrideOptions = None,
    assume_yes: AssumeYes = False,
    replace: Replace = False,
) -> None:
    """Fit and validate each method, write the report and save the models.

    If a method fails, the others still run, and the exit status is 1.
    """
    results = chartfuse.run(
        study,
        out,
        methods=methods,
        limit=limit,
        overrides=overrides,
        confirm=_make_confirmation_prompt(assume_yes),
        replace=replace,
    )
    _print_results(results)


@commands.command()
def predict(
    model: ModelDirectory,
    data: DataPath,
    out: OutputFile,
    limit: Limit = None,
    overrides: OverrideOptions = None,
    cache: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Keep summaries and embeddings in this directory, so that a later command can "
            "reuse them or resume.",
        ),
    ] = None,
) -> None:
    """Score new encounters with a saved model. The data needs no labels."""
    table = chartfuse.predict(model, data, out, limit=limit, overrides=overrides, cache=cache)
    # With several kinds of label, each row leaves the columns of the other kinds empty.
    results = [table[name] for name in ("probability", "low") if name in table.columns]
    scored = table.filter(results[0].is_not_null() | results[-1].is_not_null())
    scored_count, total_count = (rows["id"].n_unique() for rows in (scored, table))
    total = f" of {total_count:,}" if scored_count < total_count else ""
    typer.echo(f"Scored {scored_count:,}{total} encounters: {out}")


@commands.command()
def evaluate(
    model: ModelDirectory,
    study: DataPath,
    out: OutputDirectory,
    limit: Limit = None,
    overrides: OverrideOptions = None,
    unrelated_ids: UnrelatedIds = False,
    replace: Replace = False,
) -> None:
    """Validate a saved model on another hospital or a later period.

    Patients that the model was trained on are left out and counted.
    """
    results = chartfuse.evaluate(
        model,
        study,
        out,
        limit=limit,
        overrides=overrides,
        unrelated_ids=unrelated_ids,
        replace=replace,
    )
    _print_results(results)


@commands.command()
def recalibrate(
    model: ModelDirectory,
    study: DataPath,
    out: OutputDirectory,
    limit: Limit = None,
    overrides: OverrideOptions = None,
    unrelated_ids: UnrelatedIds = False,
    replace: Replace = False,
) -> None:
    """Adapt a saved model's risks and thresholds to another hospital.

    The new model is saved with cross-validated figures before and after.
    """
    results = chartfuse.recalibrate(
        model,
        study,
        out,
        limit=limit,
        overrides=overrides,
        unrelated_ids=unrelated_ids,
        replace=replace,
    )
    _print_headline(results)
    typer.echo(f"Model: {results.model_directory}")


@commands.command()
def monitor(
    model: ModelDirectory,
    data: DataPath,
    out: OutputDirectory,
    period: Annotated[
        Literal["day", "week", "month", "quarter", "year"],
        Option(help="The length of a period."),
    ] = "month",
    by: Annotated[
        str | None,
        Option(
            metavar="COL",
            help="The column of dates, or one whose values are the periods. The default is the "
            "prediction time.",
        ),
    ] = None,
    since: Annotated[
        str | None, Option(metavar="DATE", help="The first day to read, as in 2026-01-31.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An input that raises no alarm. The option can be repeated."),
    ] = None,
    overrides: OverrideOptions = None,
) -> None:
    """Compare new encounters with a saved model's training data, period by period.

    The data needs no labels. If there is an alarm, the exit status is 1.
    """
    from chartfuse.study.output_files import replace_unprintable

    result = chartfuse.monitor(
        model,
        data,
        out,
        period=period,
        by=by,
        since=since,
        ignore=ignore or (),
        overrides=overrides,
    )
    lines = [f"Alarm: {alarm}" for alarm in result.alarms] or ["No alarm."]
    for line in (*lines, *(f"! {caution}" for caution in result.cautions)):
        typer.echo(replace_unprintable(line))
    typer.echo(f"Page: {out / 'monitor.html'}")
    if result.alarms:
        raise typer.Exit(1)


@commands.command()
def explain(
    model: ModelDirectory,
    study: StudyPath,
    encounter_id: Annotated[str, Option("--id", metavar="ID", help="The encounter's identifier.")],
    out: OutputFile,
    time: Annotated[
        str | None,
        Option(
            metavar="T",
            help="With repeated predictions, explain the one at this offset, such as 17h, or at "
            "this date and time. The default is the last.",
        ),
    ] = None,
    overrides: OverrideOptions = None,
) -> None:
    """Write an HTML page that explains one encounter's risk.

    The page shows the risk, the inputs that move it, and the summaries with their evidence. It
    contains the patient's chart.
    """
    explanation = chartfuse.explain(model, study, encounter_id, out, time=time, overrides=overrides)
    for risk in explanation.risks:
        typer.echo(f"{risk.scale.noun.capitalize()} of {risk.format_output()}")
    typer.echo(f"Page: {out}")


@commands.command()
def serve(
    model: ModelDirectory,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="The address to listen on. Any address other than loopback requires a token in "
            "the environment variable CHARTFUSE_TOKEN.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="P", help="The port to listen on. Port 0 selects any free port.")
    ] = 8000,
    allow_hosts: Annotated[
        list[str] | None,
        Option(
            "--allow-host",
            metavar="NAME",
            help="An additional host name by which clients reach the service. The option can be "
            "repeated.",
        ),
    ] = None,
    max_body_mb: Annotated[
        float,
        Option(
            metavar="N", help="The largest request, in megabytes. A larger one gets status 413."
        ),
    ] = 32,
    max_queue: Annotated[
        int,
        Option(
            metavar="N", help="The maximum number of pending requests. Further ones get status 429."
        ),
    ] = 64,
    overrides: OverrideOptions = None,
) -> None:
    """Serve a saved model over HTTP, with a web page for entering a chart."""
    chartfuse.serve(
        model,
        host=host,
        port=port,
        allow_hosts=allow_hosts or (),
        max_body_mb=max_body_mb,
        max_queue=max_queue,
        overrides=overrides,
    )


@commands.command()
def summarize(
    study: StudyPath,
    out: OutputDirectory,
    limit: Limit = None,
    overrides: OverrideOptions = None,
    assume_yes: AssumeYes = False,
    replace: Replace = False,
) -> None:
    """Summarise each chart with the specialists and the aggregator.

    No model is fitted, so the study needs no labels.
    """
    confirm = _make_confirmation_prompt(assume_yes)
    summaries = chartfuse.summarize(
        study, out, limit=limit, overrides=overrides, confirm=confirm, replace=replace
    )
    typer.echo(f"Summarised {len(summaries):,} encounters: {out / 'summaries.jsonl'}")


@commands.command()
def extract(
    study: StudyPath,
    out: OutputDirectory,
    sample: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Write N charts for each question to review.csv."),
    ] = None,
    reviewed: Annotated[
        Path | None,
        Option(metavar="FILE", help="Learn from this table of id, name and reviewed."),
    ] = None,
    limit: Limit = None,
    overrides: OverrideOptions = None,
) -> None:
    """Answer the questions in [data.extract] from each chart's notes, with quotes.

    The study needs no task and no labels.
    """
    from chartfuse.study.commands.extract import describe_outputs

    answers = chartfuse.extract(
        study, out, sample=sample, reviewed=reviewed, limit=limit, overrides=overrides
    )
    typer.echo(describe_outputs(answers, out, has_sheet=bool(sample)))


@commands.command()
def prompts(
    study: StudyPath,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write each prompt to this directory, as a file to edit."),
    ] = None,
    draft: Annotated[
        bool,
        Option("--draft", help="Have the language model rewrite the prompts for the question."),
    ] = False,
    overrides: OverrideOptions = None,
) -> None:
    """Print the agents' prompts, or write them as files to edit."""
    texts = chartfuse.prompts(study, out, draft=draft, overrides=overrides)
    if out is None:
        typer.echo("\n\n".join(f"--- {agent} ---\n{text}" for agent, text in texts.items()))
        return
    typer.echo(f"# Wrote {len(texts)} prompts to {out}. To use them, add to the study:")
    study_directory = study if study.is_dir() else study.parent
    for agent in texts:
        path = Path(os.path.relpath(out / f"{agent}.txt", study_directory))
        typer.echo(f"\n[agents.{agent}]\nprompt = {json.dumps(path.as_posix())}")


@commands.command()
def export(
    predictions: Annotated[
        Path,
        Argument(
            metavar="PREDICTIONS", help="The output directory of a run, or a file of predictions."
        ),
    ],
    study: StudyPath,
    out: OutputDirectory,
    overrides: OverrideOptions = None,
) -> None:
    """Write predictions in the MEDS schema, which meds-evaluation reads."""
    for file in chartfuse.export_meds(predictions, study, out, overrides=overrides):
        typer.echo(f"Wrote {file}")


@commands.command()
def download(
    source: Annotated[
        Path, Argument(metavar="STUDY", help="A study file, or the directory of a saved model.")
    ],
    out: OutputDirectory,
    overrides: OverrideOptions = None,
) -> None:
    """Download a study's pretrained models, for use on a machine without a network."""
    directories = chartfuse.download(source, out, overrides=overrides)
    for name, directory in directories.items():
        typer.echo(f"{name}: {directory}")
    usage = f"To use only these: export CHARTFUSE_MODELS={shlex.quote(str(out.absolute()))}"
    typer.echo(usage if directories else "It needs no model from the hub.")


@commands.command("methods")
def print_methods() -> None:
    """List the methods, cheapest first, with the inputs that each one needs."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from chartfuse.methods.registry import list_methods

    table = Table(Column("Method", no_wrap=True), "Needs", "What it is", box=box.SIMPLE_HEAD)
    for spec in list_methods().values():
        needs = "; and ".join(" or ".join(group) for group in spec.needs)
        table.add_row(spec.name, needs, spec.summary)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 240  # One line for each method, for grep.
    console.print(table)


def _make_confirmation_prompt(assume_yes: bool) -> Callable[[str], bool] | None:
    """Return a yes/no prompt, or None if `assume_yes` is set or the input is not a terminal."""
    is_interactive = not assume_yes and sys.stdin.isatty()
    return partial(typer.confirm, default=True, err=True) if is_interactive else None


def _print_headline(results: chartfuse.Results) -> None:
    from rich.console import Console

    Console(highlight=False).print(results.format_headline())
    typer.echo(f"Report: {results.out / 'report.html'}")


def _print_results(results: chartfuse.Results) -> None:
    """Print the headline and the paths of `results`. Exit with status 1 if a method failed."""
    _print_headline(results)
    models_directory = results.out / "models"
    if results.recommended and (models_directory / results.recommended).is_dir():
        typer.echo(f"Model: {models_directory / results.recommended}")
    elif any(models_directory.glob("*/model.json")):
        typer.echo(f"Models (none is recommended): {models_directory}")
    if results.failures:
        raise typer.Exit(1)
