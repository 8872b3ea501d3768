# Every key and its default stand in codsworth/config/schema.py; `python train.py --help` lists them.
# The files in this folder hold only what differs.
#
# In Hydra, an experiment's own values win over a group chosen on the command line. Our experiments therefore set
# model, data and optim through group files, so that `+experiment=350m model=tiny` gives the tiny model.
defaults:
  - schema
  - model: tiny
  - data: stdlib
  - optim: muon
  - cluster: gpu
  - _self_
  - override hydra/job_logging: none

# All ranks share run.dir, so Hydra gets no folder and no log file of its own.
hydra:
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: runs/hydra/${now:%Y-%m-%d_%H-%M-%S} # only for a plugin's files: submitit's logs, Optuna's best trial
  hydra_logging:
    root:
      level: WARNING
      handlers: []
    loggers:
      hydra_plugins: {level: INFO, handlers: [console]}
  help:
    template: |
      ${hydra.help.header}

      == Groups, as in model=124m or +experiment=350m ==
      $APP_CONFIG_GROUPS
      == Flags ==
      --config : Start from a saved config.yaml instead of the defaults
      $FLAGS_HELP
