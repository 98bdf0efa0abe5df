"""MoMA's predictor in 5 folds, against the transformers Trainer with PEFT, to the same loss.

    python benchmarks/predictor.py STUDY [--limit 300]

Both read the same texts: the notes of a sample with as many of each class, in place of summaries.
The Trainer has the paper's settings. It is stopped in each fold once its loss on that fold's
held-out rows is as low as ours, which we never see, or once that one fold has taken as long as all
five of ours. Its checks and all loading are not timed.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from sklearn.metrics import log_loss

from chartfuse.agents.charts import format_notes
from chartfuse.methods.learner import take_rows
from chartfuse.outcomes.folds import assign_folds
from chartfuse.outcomes.targets import build_targets
from chartfuse.study.study_file import Study

FOLD_COUNT, CHECK_COUNT = 5, 4


class StopAtLoss(transformers.TrainerCallback):
    def __init__(self, compute_loss, target_loss, time_limit):
        self._compute_loss = compute_loss
        self._target_loss, self._time_limit = target_loss, time_limit
        self.seconds, self.losses = 0.0, []

    def on_step_begin(self, *_, **__):
        self._started = time.perf_counter()

    def on_step_end(self, arguments, state, control, **_):
        self.seconds += time.perf_counter() - self._started
        if self.seconds >= self._time_limit * (len(self.losses) + 1) / CHECK_COUNT:
            self.losses.append(self._compute_loss())
            control.should_training_stop = (
                self.losses[-1] <= self._target_loss or len(self.losses) == CHECK_COUNT
            )


def run_trainer(files, examples, held_out, target_loss, time_limit, directory):
    tokenizer = files.load(transformers.AutoTokenizer)
    base = files.load(
        transformers.AutoModelForSequenceClassification,
        dtype=torch.float32,
        pad_token_id=tokenizer.pad_token_id,
    )
    adapters = {"r": 32, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", **adapters))
    collate = transformers.DataCollatorWithPadding(tokenizer)
    validation = sorted(
        (examples[row] for row in np.flatnonzero(held_out)),
        key=lambda example: len(example["input_ids"]),
    )

    @torch.no_grad()
    def compute_loss():
        model.eval()
        batches = [validation[start : start + 8] for start in range(0, len(validation), 8)]
        losses = [model(**collate(batch)).loss.item() * len(batch) for batch in batches]
        return sum(losses) / len(validation)

    settings = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        warmup_steps=2,
        max_steps=3500,
        weight_decay=0.01,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    callback = StopAtLoss(compute_loss, target_loss, time_limit)
    training = [examples[row] for row in np.flatnonzero(~held_out)]
    trainer = transformers.Trainer(model, settings, collate, training, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return callback


def compare_trainers(options, directory):
    study = Study.read(options.study)
    cohort, rng = study.read_cohort(), np.random.default_rng(0)
    y = build_targets(study.task, cohort).y[:, 0]
    samples = [
        rng.permutation(np.flatnonzero(y == index))[: options.limit // 2] for index in (0, 1)
    ]
    cohort = cohort.take(np.sort(np.concatenate(samples)))
    targets, run_context = build_targets(study.task, cohort), study.create_run_context(directory)
    folds, y = assign_folds(targets, FOLD_COUNT, 0), targets.y[:, 0]
    pipeline = study.create_model("moma-paper", run_context).build_pipeline(cohort, study.task)
    target_losses = []
    with run_context.timings.measure_stage("predictor"):
        inputs = pipeline.learner.encode_summaries(format_notes(cohort))
        for fold in range(FOLD_COUNT):
            train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
            fitted = pipeline.fit(take_rows(inputs, train), targets.take(train)).fitted
            risks = fitted.predict_prepared(take_rows(inputs, test)).values[0]
            target_losses.append(log_loss(y[test], risks))
    seconds = run_context.timings.sum_seconds()
    print(f"Chartfuse: {seconds:.1f} s, {resource.getrusage(0).ru_maxrss / 2**20:.1f} GB")
    pairs = zip(inputs["prompts"], y.tolist(), strict=True)
    examples = [{"input_ids": list(prompt.ids), "label": label} for prompt, label in pairs]
    trainer_seconds, reached_count = 0.0, 0
    for fold, target_loss in enumerate(target_losses):
        callback = run_trainer(
            run_context.model_pool.get_files("predictor"),
            examples,
            folds == fold,
            target_loss,
            seconds,
            directory,
        )
        trainer_seconds += callback.seconds
        reached_count += callback.losses[-1] <= target_loss
        print(
            f"fold {fold}: loss {target_loss:.3f}, Trainer {np.round(callback.losses, 3)}",
            flush=True,
        )
    print(f"Trainer: {trainer_seconds:.1f} s, {trainer_seconds / seconds:.1f}x")
    print(f"folds in which it reached our loss: {reached_count}")
    print(f"peak memory: {resource.getrusage(0).ru_maxrss / 2**20:.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--limit", type=int, default=300)
    with tempfile.TemporaryDirectory() as directory:
        compare_trainers(parser.parse_args(), Path(directory))


if __name__ == "__main__":
    main()
