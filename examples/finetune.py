"""Fine-tunes a pretrained encoder with Transformers' Trainer, which finds the xla device by itself.

pip install transformers accelerate
python examples/finetune.py [MODEL]
"""

import itertools
import random
import sys
import tempfile

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import lazyxla

THINGS = ["film", "book", "meal", "concert", "hotel", "game", "lecture", "album"]
VERDICTS = [
    ["dreadful", "boring", "a mess", "awful", "a waste of time", "terrible"],
    ["wonderful", "superb", "a delight", "great", "worth every penny", "excellent"],
]

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilbert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(name)
rows = [
    {**tokenizer(f"The {thing} was {verdict}."), "labels": label}
    for label, verdicts in enumerate(VERDICTS)
    for thing, verdict in itertools.product(THINGS, verdicts)
]
random.Random(0).shuffle(rows)

with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(
        model_init=lambda: AutoModelForSequenceClassification.from_pretrained(name),
        args=TrainingArguments(folder, num_train_epochs=3, learning_rate=1e-4, save_strategy="no", report_to=[]),
        processing_class=tokenizer,  # It pads each batch to its longest row.
        train_dataset=rows[:80],
        eval_dataset=rows[80:],
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
    )
    trainer.train()
    print(f"accuracy: {trainer.evaluate()['eval_accuracy']:.1%} on {trainer.model.device}")
print(f"{lazyxla.metrics.compiles()} compiles, fallbacks to the CPU: {lazyxla.metrics.fallbacks() or 'none'}")
