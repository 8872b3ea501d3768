name: adamw
beta1: 0.9
weight_decay: 0.1
