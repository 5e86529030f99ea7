# @package _global_
# The default recipe. Neither paper gives its LDA settings.
model:
  passes: 20
