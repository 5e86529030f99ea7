# Your own corpus. This file is selected when you give data.path= without data=.
name: null
split_long: true
language: auto
