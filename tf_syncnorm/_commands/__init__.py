"""The subcommands of `python -m tf_syncnorm`. Importing the package does not load them."""
