# Any transformers causal LM, with its own shape and tokenizer: model=pretrained model.name=distilbert/distilgpt2
name: ???
