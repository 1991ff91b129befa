"""Running a plan of trainings and evaluations on Dask. Only the workers import the networks."""
