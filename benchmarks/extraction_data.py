"""The charts, questions and true answers of benchmarks/extraction.py.

Every fourth row of each source was used to develop the method, and is never measured.
"""

import polars as pl

CHART_COUNT = 300
ALCOHOL_CASE_COUNT = 60
GRADES = ["G1", "G2", "G3", "G4"]
STAGES = ["Stage I", "Stage II", "Stage III", "Stage IV"]
ORGANS = {
    "LGG": "brain",
    "KIRC": "kidney",
    "LIHC": "liver",
    "CHOL": "liver",
    "OV": "ovary",
    "CESC": "cervix",
    "PAAD": "pancreas",
    "HNSC": "mouth or throat",
}
INJURY_QUESTIONS = {
    "fracture": {"question": "Does the patient have a fracture?"},
    "drinking": {"question": "Had the patient been drinking alcohol?"},
}
PATHOLOGY_QUESTIONS = {
    "report_grade": {"question": "What is the histologic grade of the tumour?", "classes": GRADES},
    "organ": {
        "question": "In which organ is the primary tumour?",
        "classes": list(dict.fromkeys(ORGANS.values())),
    },
    "stage": {"question": "What is the pathologic stage?", "classes": STAGES},
    "squamous": {"question": "Is the tumour a squamous cell carcinoma?"},
    "renal": {"question": "Is the tumour a renal cell carcinoma?"},
}


def read_rows(path, is_development=False):
    rows = pl.read_csv(path, infer_schema=False).with_row_index()
    return rows.filter((pl.col("index") % 4 == 0) == is_development)


def format_yes_no(condition):
    return condition.replace_strict({True: "yes", False: "no"}, default=None)


def read_injuries(directory):
    """Return `id`, `text` and the true answers. Alcohol is enriched, from 2% to 20%."""
    rows = read_rows(directory / "injuries" / "encounters.csv")
    counts = {"1": ALCOHOL_CASE_COUNT, "0": CHART_COUNT - ALCOHOL_CASE_COUNT}
    sample = pl.concat(rows.filter(alcohol=x).sample(count, seed=0) for x, count in counts.items())
    return sample.sample(fraction=1, shuffle=True, seed=0).select(
        id="case",
        text="narrative",
        fracture=format_yes_no(pl.col("diagnosis") == "FRACTURE"),
        drinking=format_yes_no(pl.col("alcohol") == "1"),
    )


def read_pathology(directory, is_development=False):
    """Return `id`, `text` and the true answers, which are null where the source has none."""
    rows = read_rows(directory / "pathology" / "encounters.csv.gz", is_development)
    cancer = pl.col("cancer")
    sample = rows.filter(pl.col("grade").is_in(GRADES)).sample(CHART_COUNT, shuffle=True, seed=0)
    return sample.select(
        id="patient",
        text="report",
        report_grade="grade",
        organ=cancer.replace_strict(ORGANS, default=None),
        stage=pl.col("pathologic_stage").str.extract(r"^(Stage [IV]+)"),
        # The cervical cohort has squamous and glandular tumours.
        squamous=format_yes_no(pl.when(cancer != "CESC").then(cancer == "HNSC")),
        renal=format_yes_no(cancer == "KIRC"),
    )


# These charts and their answers are model-labelled. "no" also accepts an empty value.
_DIABETES, _DIABETE = "Does the patient have diabetes?", "Le patient a-t-il un diabète ?"
_STROKE, _EPILEPSIE = "Has the patient had a stroke?", "Le patient est-il épileptique ?"
CONTEXT_CASES = [
    ("affirmed", "en", _DIABETES, ["Type 2 diabetes on metformin. No chest pain."], "yes"),
    ("affirmed", "en", _STROKE, ["Her daughter reports that she had a stroke in May."], "yes"),
    ("affirmed", "fr", _DIABETE, ["Son diabète est traité par insuline. Pas de fièvre."], "yes"),
    ("affirmed", "fr", _EPILEPSIE, ["Épilepsie connue depuis l'enfance."], "yes"),
    ("negation", "en", _DIABETES, ["Denies hypertension, diabetes or gout."], "no"),
    ("negation", "en", _STROKE, ["Dizziness. Stroke was ruled out by MRI."], "no"),
    ("negation", "fr", _DIABETE, ["Ni hypertension ni diabète."], "no"),
    ("negation", "fr", _EPILEPSIE, ["Aucun antécédent d'épilepsie."], "no"),
    ("family", "en", _DIABETES, ["Knee pain.\nFamily history: diabetes, gout."], "no"),
    ("family", "en", _STROKE, ["His brother died of a stroke at 60. Seen for a rash."], "no"),
    ("family", "fr", _DIABETE, ["Toux depuis hier. Diabète chez la mère."], "no"),
    ("family", "fr", _EPILEPSIE, ["Son frère est épileptique. Entorse du poignet."], "no"),
    ("correction", "en", _STROKE, ["Acute stroke.", "On review, migraine and not a stroke."], "no"),
    ("correction", "en", _DIABETES, ["No diabetes.", "Correction: he does have diabetes."], "yes"),
    ("correction", "fr", _DIABETE, ["Diabète de type 2.", "Erratum : pas de diabète."], "no"),
    ("correction", "fr", _EPILEPSIE, ["Pas d'épilepsie.", "L'EEG confirme une épilepsie."], "yes"),
]
