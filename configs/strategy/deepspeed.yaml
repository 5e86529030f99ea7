# DeepSpeed, on any number of ranks.
name: deepspeed
# The ZeRO stage: 0 shards nothing, 1 the optimizer state, 2 also the gradients, and 3 also the
# weights of a pretrained decoder's blocks.
zero: 1
offload: false # true is not supported
