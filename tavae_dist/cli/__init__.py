"""The `tavae` command line: each command parses its arguments, calls the library and prints.

Every invocation imports all of this package's modules. To keep `tavae --help` and `tavae status`
fast, a function that needs a slow library (torch, Ray, Hydra, pydantic, NumPy, SQLAlchemy, or
filelock through `tavae_dist.storage`) imports it when it is called.
"""
