source: hf://HuggingFaceFW/fineweb-edu
hub_config: sample-10BT
tokenizer: openai-community/gpt2
