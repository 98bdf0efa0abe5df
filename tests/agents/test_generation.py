import pickle
import tracemalloc

import numpy as np

from chartfuse.agents.generation import Generation, ReindexedGenerations, Transcript


def make_generation(row):
    chart = f"Fièvre {row}. " * 1000
    return Generation(row, "aggregator", [{"role": "user", "content": chart}], "Ill.", 9, 2, chart)


def test_a_transcript_round_trips_through_an_unnamed_file(tmp_path, monkeypatch):
    monkeypatch.setattr("chartfuse.agents.generation._MAX_BYTES_IN_MEMORY", 10_000)
    transcript = Transcript(tmp_path)
    tracemalloc.start()
    transcript.extend(map(make_generation, range(200)))
    assert transcript[3] == make_generation(3)
    transcript.extend(map(make_generation, range(200, 400)))
    assert [item.row for item in ReindexedGenerations(transcript, np.arange(400) + 5)] == [
        *range(5, 405)
    ]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1_000_000  # of 10 MB
    assert transcript[-2:] == [make_generation(398), make_generation(399)]
    assert not list(tmp_path.iterdir())
    assert pickle.loads(pickle.dumps(transcript)) == ()
