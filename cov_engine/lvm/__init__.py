"""The large vision model: a LLaMA over image codes, and the tokenizer that makes the codes."""
