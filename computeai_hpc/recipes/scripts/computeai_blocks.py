"""Divide plain texts into blocks for `--stage pt`, with no token left out."""

from typing import Any

from llamafactory.data import loader
from llamafactory.data.processor import PretrainDatasetProcessor


class WholeTexts(PretrainDatasetProcessor):  # type: ignore[misc]
    """Replaces LLaMA-Factory's processor, which drops the end of each 1,000 rows and a block's first token."""

    def preprocess_dataset(self, examples: dict[str, list[Any]]) -> Any:
        if not self.data_args.packing:
            return super().preprocess_dataset(examples)
        tokenizer = self.tokenizer
        texts = [messages[0]["content"] + tokenizer.eos_token for messages in examples["_prompt"]]
        tokens = [token for row in tokenizer(texts, add_special_tokens=False)["input_ids"] for token in row]
        opening = [tokenizer.bos_token_id] if getattr(tokenizer, "add_bos_token", False) else []
        size = self.data_args.cutoff_len - len(opening)
        # The last block overlaps the one before it, since a very short one may have nothing to learn from.
        last = max(len(tokens) - size, 0)
        blocks = [opening + tokens[start : start + size] for start in (*range(0, last, size), last)]
        return {"input_ids": blocks, "attention_mask": [[1] * len(block) for block in blocks]}


def install() -> None:
    """Have LLaMA-Factory use this processor."""
    loader.PretrainDatasetProcessor = WholeTexts
