from tests.notebook.moving import lab

__all__ = ["lab"]
