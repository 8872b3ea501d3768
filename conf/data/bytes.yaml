# One token for each byte.
tokenizer: bytes
