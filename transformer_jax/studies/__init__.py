"""Ablation studies, in four stages of which each knows only the one before.

plan: `study_file`, `design`, `survey` (with `inputs`, `twins` and `budgets`), `arms`, `planner`
run: `folder`, `results`, `runner`, `workers` and `worker`, `tasks`, `measuring`, `slurm`
analyse: `summary`, `tuning`, `scaling`, `verdicts`
render: `prose`, `tables`, `formats`, `plots`, `report`

`conduct` leads through them.
"""
