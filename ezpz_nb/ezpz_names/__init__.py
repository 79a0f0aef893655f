"""Names that exist only so that scripts written for ezpz run. Each is a thin wrapper of ezpz_nb's own API.

Import them by ezpz's paths, which re-export them: `ezpz_nb.dist`, `.utils`, `.flops`, `.configs`,
`.data.vision`, `.models`, `.examples`, `.cli.flags` and `.cli.help_format`. New features belong elsewhere.
"""
