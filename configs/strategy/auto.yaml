# Selects single for one rank (process), and ddp for more.
name: auto
