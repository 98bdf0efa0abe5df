"""Synthetic tables with the columns and the rough distributions of well-known public ones."""

import numpy as np
import polars as pl


def draw_patient_indices(rng, patient_count, repeat_probability):
    visit_counts = rng.geometric(1 - repeat_probability, patient_count)
    return np.repeat(np.arange(patient_count), visit_counts)


def make_diabetes_table(patient_count=800, seed=0):
    """After the UCI table of diabetic encounters at 130 hospitals."""
    rng = np.random.default_rng(seed)
    patient = draw_patient_indices(rng, patient_count, 0.3)
    row_count = len(patient)
    inpatient_count = rng.poisson(0.7, row_count)
    columns = {
        "encounter_id": rng.choice(10**8, row_count, replace=False),
        "patient_nbr": rng.choice(10**8, patient_count, replace=False)[patient],
        "race": rng.choice(["Caucasian", "AfricanAmerican", "?"], patient_count)[patient],
        "gender": rng.choice(["Female", "Male"], patient_count)[patient],
        "age": rng.choice([f"[{n}-{n + 10})" for n in range(30, 90, 10)], patient_count)[patient],
        "admission_type_id": rng.integers(1, 9, row_count),
        "discharge_disposition_id": rng.integers(1, 26, row_count),
        "admission_source_id": rng.integers(1, 18, row_count),
        "time_in_hospital": rng.geometric(0.25, row_count).clip(1, 14),
        "medical_specialty": rng.choice([f"Specialty{n}" for n in range(40)], row_count),
        "num_lab_procedures": rng.integers(1, 100, row_count),
        "num_medications": rng.poisson(16, row_count),
        "number_inpatient": inpatient_count,
        "diag_1": (rng.zipf(1.3, row_count) * 7) % 700 + 100,
        "insulin": rng.choice(["No", "Up", "Down", "Steady"], row_count),
        "readmitted": 1 * (rng.random(row_count) < 0.1 + 0.1 * inpatient_count),
    }
    return pl.DataFrame(columns)


def make_heart_failure_table(row_count=299, seed=0):
    """After the UCI heart failure clinical records: staggered entry, and deaths that come early."""
    rng = np.random.default_rng(seed)
    died = rng.random(row_count) < 0.32
    columns = {
        "age": rng.normal(59 + 6 * died, 11).round(),
        "creatinine_phosphokinase": rng.lognormal(5.6, 1.1, row_count).round(),
        "ejection_fraction": rng.normal(40 - 7 * died, 11).round().clip(14, 80),
        "platelets": 1000 * rng.normal(263, 70, row_count).round(),
        "serum_creatinine": rng.lognormal(0.1 + 0.4 * died, 0.4).round(1),
        "serum_sodium": rng.normal(137 - 2 * died, 4).round(),
        "sex": rng.integers(0, 2, row_count),
        "time": np.where(died, 4 + rng.exponential(75, row_count), rng.uniform(40, 285, row_count)),
        "DEATH_EVENT": 1 * died,
    }
    return pl.DataFrame(columns).with_columns(pl.col("time").round())


def make_icu_table(patient_count=600, seed=0):
    """After eICU's `patient` table: unit stays within hospital stays within patients."""
    rng = np.random.default_rng(seed)
    stay_patient = draw_patient_indices(rng, patient_count, 0.2)
    stay = draw_patient_indices(rng, len(stay_patient), 0.2)
    patient, row_count, stay_count = stay_patient[stay], len(stay), len(stay_patient)
    hospital = rng.integers(0, 60, patient_count)[patient]
    columns = {
        "patientunitstayid": 141_000 + rng.choice(10**6, row_count, replace=False),
        "patienthealthsystemstayid": rng.choice(10**6, stay_count, replace=False)[stay],
        "gender": rng.choice(["Female", "Male"], patient_count)[patient],
        "age": rng.integers(18, 90, patient_count)[patient],
        "hospitalid": hospital,
        "wardid": 3 * hospital + rng.integers(0, 3, row_count),
        "admissionheight": rng.normal(170, 10, patient_count).round()[patient],
        "hospitaladmitoffset": -rng.exponential(900, row_count).round(),
        "hospitaldischargeoffset": rng.exponential(8000, row_count).round(),
        "hospitaldischargetime24": [f"{n % 24:02}:{n % 60:02}:00" for n in range(row_count)],
        "unittype": rng.choice(["MICU", "SICU", "CCU"], row_count),
        "unitvisitnumber": rng.integers(1, 3, row_count),
        "admissionweight": rng.normal(80, 15, row_count).round(1),
        "dischargeweight": rng.normal(80, 15, row_count).round(1),
        "unitdischargeoffset": rng.exponential(3000, row_count).round(),
        "uniquepid": [f"002-{n}" for n in rng.choice(10**5, patient_count, replace=False)[patient]],
        "died": 1 * (rng.random(stay_count) < 0.1)[stay],
    }
    return pl.DataFrame(columns)
