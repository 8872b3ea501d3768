# SHIM: use codsworth.tools.ladder.train_ladder (log_plan; waiting_rungs now checks the folder) and prediction.plan_ladder
# ruff: noqa
from codsworth.tools.ladder.prediction import plan_ladder as checked_plan
from codsworth.tools.ladder.train_ladder import check_ranks, claim, ladder, waiting_rungs
from codsworth.tools.ladder.train_ladder import log_plan as introduce
from codsworth.tools.ladder.train_ladder import waiting_rungs as check_folder
