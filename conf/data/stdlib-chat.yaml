# Python's standard library, and conversations made from it. train.stages brings the second in.
mixture:
  - {name: code, source: "builtin:stdlib", weight: 1}
  - {name: chat, source: "builtin:stdlib-chat", weight: 0}
packing: whole
mask_documents: true # so that conversations can share a sequence
