"""sources -> readers -> tokenizer -> parts -> token store -> sample order -> batches."""
