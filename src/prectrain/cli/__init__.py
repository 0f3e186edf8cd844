"""The command line, and the only package that imports Hydra.

`main` tidies the `arguments`, offers Hydra the files of the `catalog`, and lets it compose a `config` for each
`job`. A job's `execution` checks the settings, `assemble`s their `targets`, and runs one of the `tasks`.
"""
