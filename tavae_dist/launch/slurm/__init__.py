"""SLURM job arrays, queue queries, and the supervisor process of each job."""
