"""ezpz's `data.vision`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.ezpz_names.vision import get_fake_data, get_imagenet, get_imagenet1k, get_mnist, get_openimages

__all__ = ["get_fake_data", "get_imagenet", "get_imagenet1k", "get_mnist", "get_openimages"]
