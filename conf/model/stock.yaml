# Any transformers architecture, with fresh weights: model=stock model.name=FOLDER, which needs only a config.json
name: ???
weights: fresh
