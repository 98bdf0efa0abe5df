"""How many injected errors the evidence check finds, and how many faithful sentences it flags.

python benchmarks/evidence.py DATA [--part test] [--mistakes]
"""

import argparse
import random
import re
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from scipy.stats import binomtest

from chartfuse.agents.evidence import check_summary
from chartfuse.agents.evidence.filtering import SentenceFilter
from chartfuse.agents.evidence.sources import EvidenceSource
from chartfuse.agents.generation import Generation

CHOICE = re.compile(r"\[(.*?)\|(.*?)\]")
NUMBER = re.compile(r"(?<![\w.,])\d+(?:,\d{3})*(?:\.\d+)?")
MAIN_ERROR_KINDS = ("altered number", "flipped negation", "foreign sentence")
FINDINGS, WORD, WORDS = "Sign_symptom|Disease_disorder", "[a-z]{5,}", "[a-z]{3,}(?: [a-z]{3,})?"
# By kind: the annotations' types, the form of a mention, and the ways to add it to a sentence.
INVENTIONS = {
    "finding added to a sentence": (FINDINGS, WORD, ["{0}, and there was {1}."]),
    "finding added in other words": (
        FINDINGS,
        WORDS,
        ["{0}, with {1}.", "{0} because of {1}.", "After an episode of {1}, {0}.", "{0} and {1}."],
    ),
    "drug added": ("Medication", WORD, ["{0} while taking {1}.", "{0}, and {1} was given."]),
    "procedure added": ("Therapeutic_procedure", WORDS, ["{0} after {1}.", "{0}, requiring {1}."]),
}


def read_notes(data: Path) -> dict[str, str]:
    reports = pl.read_csv(data / "studies/pathology/encounters.csv.gz", infer_schema=False)
    notes = dict(reports.select("patient", "report").iter_rows())
    return notes | {path.stem: path.read_text() for path in data.glob("formats/brat-*/*.txt")}


def read_mentions(data: Path) -> dict[str, list[str]]:
    """Return, for each kind in `INVENTIONS`, the mentions that MACCROBAT's annotators marked."""
    text = "".join(path.read_text() for path in sorted(data.glob("formats/brat-english/*.ann")))
    return {
        kind: re.findall(rf"\t(?:{types}) \d+ \d+\t({words})$", text, re.MULTILINE)
        for kind, (types, words, _) in INVENTIONS.items()
    }


def select_wording(line: str, side: int) -> str:
    return " ".join(CHOICE.sub(lambda choice: choice[side], line).split())


def replace_number(sentence: str, pool: list[str], rng: random.Random) -> str:
    """Replace a number in `sentence` by one from `pool`, or else by 0.5 to 2 times itself."""
    old = rng.choice(list(NUMBER.finditer(sentence)))
    value, decimals = float(old[0].replace(",", "")), len(old[0].partition(".")[2])
    scaled = [f"{value * factor + 10**-decimals:.{decimals}f}" for factor in (0.5, 0.8, 1.2, 2)]
    others = [new for new in pool if float(new.replace(",", "")) != value]
    others = others or [new for new in scaled if float(new) != value]
    return sentence[: old.start()] + rng.choice(others) + sentence[old.end() :]


def generate_cases(
    key: str, summaries: dict[str, str], note: str, mentions: dict[str, list[str]]
) -> Iterator[tuple[str, str]]:
    rng = random.Random(key)
    foreign = [line for other in summaries if other != key for line in summaries[other].split("\n")]
    for line in summaries[key].split("\n"):
        faithful = select_wording(line, 1)
        yield "faithful", faithful
        yield "foreign sentence", select_wording(rng.choice(foreign), 1)
        if CHOICE.search(line):
            yield "flipped negation", select_wording(line, 2)
        if NUMBER.search(faithful):
            yield "altered number", replace_number(faithful, [], rng)
            yield (
                "number from elsewhere in the note",
                replace_number(faithful, NUMBER.findall(note), rng),
            )
        for kind, pool in mentions.items():
            absent = [
                mention
                for mention in pool
                if not any(word[:5] in note.lower() for word in mention.split())
            ]
            kind_rng = rng if kind == "finding added to a sentence" else random.Random(kind + line)
            added, (*_, forms) = kind_rng.choice(absent), INVENTIONS[kind]
            yield kind, random.Random(line).choice(forms).format(faithful[:-1], added)


def is_dropped(sentence: str, note: str) -> bool:
    sentence_filter = SentenceFilter([[EvidenceSource("notes", "", note)]], "", keeps_verdict=False)
    generation = Generation(0, "aggregator", [], sentence, 0, 0, source=note)
    return bool(sentence_filter.filter_reply(generation, token_limit=256).dropped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data sets")
    parser.add_argument("--part", choices=["development", "test"], default="test")
    parser.add_argument("--mistakes", action="store_true", help="print each wrong answer")
    options = parser.parse_args()
    dataset = tomllib.loads(Path(__file__).with_name("evidence_summaries.toml").read_text())
    notes, mentions = read_notes(options.data), read_mentions(options.data)
    flagged, dropped, seconds = defaultdict(list), defaultdict(list), []
    for kind_of_note, summaries in dataset[options.part].items():
        for key in summaries:
            added = mentions if kind_of_note == "english" else {}
            kinds, sentences = zip(*generate_cases(key, summaries, notes[key], added), strict=True)
            summary, started = "\n\n".join(sentences), time.process_time()
            claims = check_summary(summary, [notes[key]])
            seconds.append((time.process_time() - started) / len(sentences))
            flags = defaultdict(list)
            for claim in claims:
                flags[summary.count("\n\n", 0, claim.start)] += claim.flags
            for index, (kind, sentence) in enumerate(zip(kinds, sentences, strict=True)):
                flagged[kind].append(bool(flags[index]))
                dropped[kind].append(is_dropped(sentence, notes[key]))
                if options.mistakes and bool(flags[index]) == (kind == "faithful"):
                    flag_texts = [
                        (flag.kind, summary[flag.start : flag.end][:20]) for flag in flags[index]
                    ]
                    print(f"{key} {kind}: {sentence} {flag_texts}")
    for results in (flagged, dropped):
        results["all three injected kinds"] = [
            hit for kind in MAIN_ERROR_KINDS for hit in results[kind]
        ]
        results["all inventions in a sentence"] = [
            hit for kind in INVENTIONS for hit in results[kind]
        ]
    print("Sentences flagged, with 95% intervals, and the share that moma drops")
    for kind, hits in flagged.items():
        low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
        rate = sum(hits) / len(hits)
        print(
            f"{kind:34} {sum(hits):3} of {len(hits):3}  {rate:.1%} ({low:.0%} to {high:.0%})  "
            f"{sum(dropped[kind]) / len(hits):.1%}"
        )
    print(f"{len(seconds)} notes, {1000 * sum(seconds) / len(seconds):.2f} ms a sentence")


if __name__ == "__main__":
    main()
