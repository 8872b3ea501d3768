# The defaults: the running Python's standard library, with a tokenizer trained on it. Needs no download.
