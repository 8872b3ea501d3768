# Web text, textbooks and conversations. train.stages brings the last two in.
tokenizer: openai-community/gpt2
mixture:
  - {name: web, source: "hf://HuggingFaceFW/fineweb-edu", hub_config: sample-10BT, weight: 1}
  - {name: textbooks, source: "hf://HuggingFaceTB/smollm-corpus", hub_config: cosmopedia-v2, max_tokens: 1e9, weight: 0}
  - {name: chat, source: "hf://HuggingFaceTB/smol-smoltalk", text_field: messages, weight: 0}
packing: whole
mask_documents: true # so that conversations can share a sequence
