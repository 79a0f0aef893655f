"""Names that are here only so that scripts written for ezpz run. Each is a thin layer over one of ours.

Import them by ezpz's paths: `ezpz_nb.dist`, `.utils`, `.flops`, `.configs`, `.data.vision`, `.models`,
`.examples`, `.cli.flags` and `.cli.help_format`, which only pass them on. New work belongs elsewhere.
"""
