import polars as pl
import pytest

from chartfuse import Cohort, InputError, Task
from chartfuse.labels.targets import Label
from chartfuse.outcomes.targets import build_targets


def read_classes(cells, saved_labels=None, **settings):
    cohort = Cohort(pl.DataFrame({"n": range(len(cells)), "y": cells}))
    targets = build_targets(Task(labels=["y"], label={"y": settings}), cohort, saved_labels)
    return targets.labels[0].classes, targets.y.ravel().tolist()


def test_spellings_of_a_class_are_merged_and_blank_is_unknown():
    assert read_classes(["Yes", "no", "Y", "yes", "Yes", " ", "NA"]) == (
        ("no", "Yes"),
        [1, 0, 1, 1, 1, -1, -1],
    )
    assert read_classes([1.0, 0.0, float("nan")]) == (("0", "1"), [1, 0, -1])
    assert read_classes(["10", "2", "1"])[0] == ("1", "2", "10")


def test_the_positive_class_is_never_inferred():
    with pytest.raises(InputError, match="positive = "):
        read_classes(["died", "lived"])
    assert read_classes(["died", "lived"], positive="Died") == (("lived", "died"), [1, 0])


def test_classes_and_groups_set_the_order():
    assert read_classes(["high", "low", "mid"], classes=["low", "mid", "high"])[1] == [2, 0, 1]
    groups = {"none": [0], "mild": [1, 2], "severe": [3, 4]}
    assert read_classes(["0", "4", "1", "mild"], groups=groups)[1] == [0, 2, 1, 1]
    with pytest.raises(InputError, match=r"'hihg'.*Did you mean 'high'"):
        read_classes(["hihg", "low"], classes=["low", "high"])


def test_the_classes_of_a_saved_model_are_kept_even_if_one_is_absent():
    assert read_classes(["true", "true"], [Label("y", ("0", "1"))]) == (("0", "1"), [1, 1])


def test_a_label_among_the_inputs_is_rejected():
    with pytest.raises(InputError, match="must not read it"):
        build_targets(Task(labels=["y"]), Cohort(pl.DataFrame({"y": [0, 1]}), features=["Y"]))


@pytest.mark.parametrize(
    "classes",
    [
        ("0", "1", "2"),
        ("1", "2", "10"),
        ("died", "home", "transferred"),
        ("stable", "critical", "unstable"),
        ("stage I", "stage II", "stage III"),
    ],
)
def test_a_third_class_with_one_row_is_kept(classes):
    class_names, y = read_classes([*classes[:2] * 100, classes[2]])
    assert set(class_names) == set(classes)
    assert class_names[y[-1]] == classes[2]


def test_a_third_class_with_a_positive_setting_is_rejected_with_the_key():
    with pytest.raises(InputError, match=r"3 classes.*`groups`"):
        read_classes(["died", "home"] * 100 + ["transferred"], positive="died")


@pytest.mark.parametrize("cells", [("no", "yes", "yse"), ("0", "1", "11")])
def test_a_misspelled_class_raises_an_error_that_names_the_key(cells):
    with pytest.raises(InputError, match=rf"'{cells[2]}'.*task\.label\.y\.classes"):
        read_classes([*cells[:2] * 100, cells[2]])
    assert read_classes([*cells[:2] * 100, cells[2]], classes=cells)[0] == cells
