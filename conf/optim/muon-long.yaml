# Muon for runs of thousands of steps.
momentum_warmup: 300
