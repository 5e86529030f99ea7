# The SLURM site file. Edit it, or copy it to cluster/NAME.yaml and pass cluster=NAME.
# `tavae doctor` tests it. Any key can be set on the command line, as in cluster.partition=gpu.
kind: slurm
partition: null # null uses the site's default, here and in the next two keys
account: null
qos: null
minutes: 720 # the job's time limit, at least 5; a run that reaches it saves and is requeued
nodes: 1 # nodes per run; its ranks (processes) are divided evenly among them
gpus_per_rank: 1 # 1, or 0 on a site without GPUs
gpu_type: null # such as a100, if the site requires a GPU type
runs_per_gpu: 1 # runs that share one job, GPU and training process; raise memory with it
cpus_per_rank: 1 # threads per rank; raise it to train on CPUs
memory: 8G # null if the site rejects memory requests
memory_per: node # node (--mem), cpu (--mem-per-cpu) or gpu (--mem-per-gpu)
array_limit: 64 # the maximum number of concurrent jobs
setup: [] # shell commands that run before each job, such as ["module load cuda"]
sbatch: {} # additional sbatch options, such as {constraint: a100}
