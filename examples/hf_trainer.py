"""The Hugging Face Trainer, unchanged, on a tiny model with random weights.

computeai run examples/hf_trainer.py --output_dir out
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
torch.manual_seed(0)
counting = [(torch.arange(16) + start) % 64 for start in range(512)]
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset).train(arguments.resume_from_checkpoint)
