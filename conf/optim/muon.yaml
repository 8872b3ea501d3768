# The defaults: Muon for the hidden matrices, AdamW for the rest.
# optim.balance=false optim.by_head=false gives the original Muon, without NorMuon-like normalization.
