# A shape for any number of parameters outside the embedding and the head: model=sized model.size=2e6
size: ???
