"""XLM-RoBERTa, which differs from RoBERTa only in its tokenizer."""

from substrate.models.architectures import roberta

Config, build = roberta.Config, roberta.build
