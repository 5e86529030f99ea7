# Runs a study on this machine, without SLURM. `tavae submit` returns when the runs have finished.
kind: local
parallel: 1 # run groups that run at a time; they share the CPU cores, and are assigned GPUs round-robin
runs_per_gpu: 1 # runs in a run group; on a GPU, one process trains all of them
