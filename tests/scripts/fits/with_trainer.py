"""A script for the Trainer with no code to save or load. Its masks, its order and its dropout are all random."""

import argparse
import os
import time

import pauses
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--validate", action="store_true")
parser.add_argument("--checkpoints", action="store_true")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--folds", type=int, default=1)
arguments = parser.parse_args()
rows = [[(row + place) % 19 + 1 for place in range(8)] for row in range(16 * int(os.environ["WORLD_SIZE"]))]


def masked(batch):
    labels = torch.tensor(batch)
    return {"input_ids": labels * (torch.rand(labels.shape) > 0.3), "labels": labels}


class Pauses(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        # Quick steps are saved one step later than slow ones.
        if not arguments.quick:
            time.sleep(0.11)
        pauses.at(100 * fold + state.global_step)


for fold in range(arguments.folds):
    transformers.set_seed(fold)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **shape))
    settings = transformers.TrainingArguments(
        output_dir=f"out{fold}",
        num_train_epochs=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=arguments.accumulate,
        learning_rate=0.01,
        save_strategy="epoch" if arguments.checkpoints else "no",
        eval_strategy="epoch" if arguments.validate else "no",
        ddp_backend="gloo" if int(os.environ["WORLD_SIZE"]) > 1 else None,
        remove_unused_columns=False,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    transformers.Trainer(model, settings, masked, rows, rows, callbacks=[Pauses()]).train()
    pauses.print_weights(model.parameters())
