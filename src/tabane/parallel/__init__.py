"""One model on many ranks: layouts, pipeline schedules and the planner."""
