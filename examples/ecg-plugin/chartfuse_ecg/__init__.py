"""An example plug-in. `[data.extras] ecg` is a table whose column `rr` has R-R intervals in ms.

Chartfuse imports this module to list its methods, so it must be quick to import.
"""

from chartfuse.plugins import Cost, MethodSpec

METHOD = MethodSpec(
    name="ecg-rhythm",
    summary="Logistic regression on the rate and regularity of the latest ECG.",
    learner="chartfuse_ecg.learner:RhythmLearner",
    needs=(("ecg",),),
    cost=Cost(rank=15),
)
